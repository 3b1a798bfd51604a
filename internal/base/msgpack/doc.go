// Package msgpack encodes the Go values of typed state machines so that they come
// back exactly, and refuses, by the field's name, those that would not.
//
// The format is go-msgpack's, but that library loses data without an error and has
// no hook to prevent it. So values are encoded here, to the library's own bytes
// wherever it would lose nothing, and it decodes only the parts that it gets right.
// Commands are the exception: the library alone decodes them, faults and all, so
// that a stored command means the same in every release, and they are encoded so
// that those faults cannot touch them.
package msgpack
