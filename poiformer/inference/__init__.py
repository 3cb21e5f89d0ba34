"""Scores stays with a trained model, and turns the scores into visits and explanations."""
