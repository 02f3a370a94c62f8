"""Apex's further modules."""

from apex._submodules import import_on_access

__getattr__ = import_on_access(__name__)
