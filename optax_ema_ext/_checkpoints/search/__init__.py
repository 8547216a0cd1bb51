"""The one search. A strategy proposes candidates, and `Trials` has them scored."""
