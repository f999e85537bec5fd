//! Tests on small models that they make themselves.

mod bad_input;
mod command;
mod fixture;
mod hub;
mod layouts;
mod mutation;
mod parts;
