"""From a workflow and a source to a result store: planning, block tasks, driver and clusters."""
