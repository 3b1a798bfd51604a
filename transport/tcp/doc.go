// Package tcp is a transport over TCP with mutual TLS 1.3, for networks that
// block or throttle UDP.
//
// Each transport.Conn is a TCP connection of its own, so lanes share nothing.
// All hosts of a cluster must use the same kind of transport.
package tcp
