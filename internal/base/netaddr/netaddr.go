// Package netaddr works out the address at which other machines reach a listener.
package netaddr

import (
	"net"
	"net/netip"
)

// Advertised returns the address of a listener that was asked for one address and
// bound another. A wildcard says nothing about how to reach it, so machine replaces it.
func Advertised(asked, bound, machine string) string {
	if !IsWildcard(Machine(asked)) {
		machine = Machine(asked)
	}
	_, port, _ := net.SplitHostPort(bound)
	return net.JoinHostPort(machine, port)
}

// IsWildcard reports whether a listener on machine takes every address of this one.
func IsWildcard(machine string) bool {
	ip, err := netip.ParseAddr(machine)
	return machine == "" || err == nil && ip.IsUnspecified()
}

// Machine returns the HOST of HOST:PORT, or nothing if addr has another form.
func Machine(addr string) string {
	machine, _, _ := net.SplitHostPort(addr)
	return machine
}
