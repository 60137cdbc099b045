"""One entry per public function, named after it."""
