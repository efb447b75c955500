"""Protection for tools that know nothing of it: a question before they run, and no repeat unasked."""
