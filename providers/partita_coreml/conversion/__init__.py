"""Conversion of a region to an ML Program package. It works on any platform."""
