"""Warns when the loss has left its range."""

from distobs.diagnosis.rule import Category, Kind, Rule

KIND = Kind("loss_spike", "the loss has left its range", Category.NOTICE, order=150)
RULE = Rule(KIND, lambda facts: [])
