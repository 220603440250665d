//! Reaches a target, deploys the agent there and starts it.
