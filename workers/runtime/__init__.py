"""What runs jobs: the Celery app, its broker, the publisher, the worker and beat's schedule."""
