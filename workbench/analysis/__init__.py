"""The numbers by which a model is judged: errors, baselines and the table of a report. `views` draws them."""
