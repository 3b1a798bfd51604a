// Package router finds the shard that owns a key, and the host that leads it.
//
// A [Map] divides the keys, in bytewise order, into ranges. A [Router] is given
// a [Directory] that supplies maps, and with each request a function that sends
// it. It knows nothing else about keys, hosts or networks, so it serves inside
// a host and in a remote client alike.
package router
