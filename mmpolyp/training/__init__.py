"""Training workflows: they build configs and pass them to mmengine's Runner."""
