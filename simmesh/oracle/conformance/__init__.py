"""Conformance vectors: seeded questions with simmesh's answers, and grades for another stack's."""

from simmesh.oracle.conformance.grading import grade_answers
from simmesh.oracle.conformance.vectors import KINDS, make_vectors

__all__ = ["KINDS", "grade_answers", "make_vectors"]
