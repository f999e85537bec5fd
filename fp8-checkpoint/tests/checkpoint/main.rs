//! Tests on small models that they make themselves.

mod architectures;
mod bad_input;
mod command;
mod destination;
mod experts;
mod fixture;
mod hub;
mod layouts;
mod mutation;
mod parts;
mod published;
mod sources;
mod writer;
