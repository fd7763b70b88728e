"""A step goes in; `Scores` or a `Refusal` comes out. `steps.Capture` is the way in."""
