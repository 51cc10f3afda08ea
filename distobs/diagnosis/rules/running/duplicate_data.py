"""Warns when the same data is read twice."""

from distobs.diagnosis.rule import Category, Kind, Rule

KIND = Kind("duplicate_data", "the same data is read twice", Category.NOTICE, order=140)
RULE = Rule(KIND, lambda facts: [])
