//! The oracle and the helpers of the integration tests.
