"""What each kind of job does, one module for each. `workers.tasks` lists them."""
