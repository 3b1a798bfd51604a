// Package memory is a transport within one process, for tests.
//
// It uses no sockets, goroutines or timers, so it works inside a
// testing/synctest bubble. Links can be cut and healed one way at a time.
// Every peer is trusted.
package memory
