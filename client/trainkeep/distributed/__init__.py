"""The job's processes: how they were launched, their ranks and their signals."""
