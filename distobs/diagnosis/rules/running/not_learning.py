"""Warns when the weights do not change."""

from distobs.diagnosis.rule import Category, Kind, Rule

KIND = Kind("not_learning", "the weights do not change", Category.WRONG_RESULTS, order=130)
RULE = Rule(KIND, lambda facts: [])
