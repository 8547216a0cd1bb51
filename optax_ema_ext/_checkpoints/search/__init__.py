"""The search. A strategy proposes candidates, and `Trials` has them scored."""
