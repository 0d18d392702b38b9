"""One view of the running `fit`, for all our callbacks.

| Module | Its job |
| --- | --- |
| `running` | Finds the `fit` call, and calls its callbacks in the order that ours need |
| `callback` | The base classes |
| `detour` | Runs callback code inside the compiled step |
| `recorder` | Carries each step's norms, loss and rates out of it |
| `gate` | Undoes a bad step, and caps the rate, for the guard |
| `journal` | Undoes one more cheaply on TensorFlow, by making the steps before it again |
| `batches` | Keeps a few of the training batches |
| `replay` | Runs the step on those batches again, and leaves no trace |
| `changing` | Finds the variables that training changes |
| `snapshot`, `backup` | State in memory, and on disk |
"""
