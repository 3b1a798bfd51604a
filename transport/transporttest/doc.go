// Package transporttest checks an implementation of transport.Transport
// against its contract.
package transporttest
