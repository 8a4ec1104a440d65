"""A run's attempts: whether one may start, recording it, and the incidents of its failure."""
