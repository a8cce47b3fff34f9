"""Conformance vectors: seeded questions with simmesh's answers, and grades for another stack's."""

from simmesh.conformance.grading import grade_answers
from simmesh.conformance.vectors import KINDS, make_vectors

__all__ = ["KINDS", "grade_answers", "make_vectors"]
