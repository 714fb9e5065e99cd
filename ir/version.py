"""The version of qc, readable without importing anything heavy."""

VERSION = "0.1.0"
