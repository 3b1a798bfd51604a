//go:build !linux

package quic

import "net"

func withReceiveOffload(socket *net.UDPConn) net.PacketConn { return socket }
