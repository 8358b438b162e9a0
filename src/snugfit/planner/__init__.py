"""From model shapes, a job and hardware to a plan. Needs no GPU and no weights."""
