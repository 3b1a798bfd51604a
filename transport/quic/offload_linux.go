package quic

import (
	"encoding/binary"
	"net"
	"net/netip"

	"golang.org/x/net/ipv4"
	"golang.org/x/sys/unix"
)

// An offloadSocket takes a run of packets from the kernel in one piece (UDP_GRO),
// which quic-go does not ask for by itself. It embeds the socket, so that sending
// keeps its own offload.
type offloadSocket struct {
	*net.UDPConn
	buffer        [1 << 16]byte
	controlBuffer [128]byte

	// rest is what remains of the last run, whose packets share the other fields.
	rest        []byte
	packetBytes int
	control     []byte
	from        netip.AddrPort
	addr        *net.UDPAddr
}

// withReceiveOffload returns the socket as it is if the kernel lacks the option.
func withReceiveOffload(socket *net.UDPConn) net.PacketConn {
	raw, err := socket.SyscallConn()
	if err != nil {
		return socket
	}
	var refusal error
	if raw.Control(func(fd uintptr) { refusal = unix.SetsockoptInt(int(fd), unix.SOL_UDP, unix.UDP_GRO, 1) }) != nil || refusal != nil {
		return socket
	}
	return &offloadSocket{UDPConn: socket}
}

// ReadBatch is how quic-go reads, from one goroutine. It fills at least one message.
func (s *offloadSocket) ReadBatch(messages []ipv4.Message, _ int) (n int, err error) {
	for len(s.rest) == 0 {
		if err := s.readRun(); err != nil {
			return 0, err
		}
	}
	for ; n < len(messages) && len(s.rest) > 0; n++ {
		m, size := &messages[n], min(s.packetBytes, len(s.rest))
		m.N, m.NN, m.Addr = copy(m.Buffers[0], s.rest[:size]), copy(m.OOB, s.control), s.addr
		s.rest = s.rest[size:]
	}
	return n, nil
}

func (s *offloadSocket) readRun() error {
	n, controlBytes, _, from, err := s.ReadMsgUDPAddrPort(s.buffer[:], s.controlBuffer[:])
	if err != nil {
		return err
	}
	s.rest, s.packetBytes, s.control = s.buffer[:n], n, s.controlBuffer[:controlBytes]
	if from != s.from {
		s.from, s.addr = from, net.UDPAddrFromAddrPort(from)
	}
	for control := s.control; len(control) >= unix.SizeofCmsghdr; {
		header, body, rest, err := unix.ParseOneSocketControlMessage(control)
		if err != nil {
			return err
		}
		if header.Level == unix.SOL_UDP && header.Type == unix.UDP_GRO && len(body) >= 4 {
			s.packetBytes = max(1, int(binary.NativeEndian.Uint32(body)))
		}
		control = rest
	}
	return nil
}
