//! The Linux interfaces that the agent uses.
