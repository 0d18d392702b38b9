"""Measure a model, judge the measurements, and report."""

from keras_vanish.diagnosis.examination import diagnose
from keras_vanish.diagnosis.report import Finding, Report

__all__ = ["Finding", "Report", "diagnose"]
