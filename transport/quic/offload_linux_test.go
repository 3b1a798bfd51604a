package quic

import (
	"bytes"
	"net"
	"slices"
	"testing"

	"golang.org/x/net/ipv4"
	"golang.org/x/sys/unix"
)

func TestARunOfPacketsIsCutWhereItsSenderCutIt(t *testing.T) {
	listen := func() *net.UDPConn {
		socket, err := net.ListenUDP("udp", &net.UDPAddr{IP: net.IPv4(127, 0, 0, 1)})
		if err != nil {
			t.Fatal(err)
		}
		t.Cleanup(func() { _ = socket.Close() })
		return socket
	}
	segmenting, plain := listen(), listen()
	receiver, ok := withReceiveOffload(listen()).(*offloadSocket)
	if !ok {
		t.Skip("the kernel has no UDP_GRO")
	}
	raw, err := segmenting.SyscallConn()
	if err != nil {
		t.Fatal(err)
	}
	if raw.Control(func(fd uintptr) { err = unix.SetsockoptInt(int(fd), unix.SOL_UDP, unix.UDP_SEGMENT, 4) }) != nil || err != nil {
		t.Fatal(err)
	}
	messages := make([]ipv4.Message, 2)
	for i := range messages {
		messages[i].Buffers, messages[i].OOB = [][]byte{make([]byte, 100)}, make([]byte, 128)
	}
	for _, c := range []struct {
		from *net.UDPConn
		want []string
	}{
		{segmenting, []string{"one ", "two ", "and ", "end"}},
		{plain, []string{"longer than a segment"}},
		{segmenting, []string{"four", "more", "!"}},
	} {
		var run bytes.Buffer
		for _, packet := range c.want {
			run.WriteString(packet)
		}
		for _, datagram := range [][]byte{nil, run.Bytes()} {
			if _, err := c.from.WriteTo(datagram, receiver.LocalAddr()); err != nil {
				t.Fatal(err)
			}
		}
		var got []string
		for read := 0; read < run.Len(); {
			n, err := receiver.ReadBatch(messages, 0)
			if n == 0 || err != nil {
				t.Fatalf("read %d packets: %v", n, err)
			}
			for _, m := range messages[:n] {
				got, read = append(got, string(m.Buffers[0][:m.N])), read+m.N
				if m.Addr.String() != c.from.LocalAddr().String() {
					t.Errorf("a packet of %v is said to be of %v", c.from.LocalAddr(), m.Addr)
				}
			}
		}
		if !slices.Equal(got, c.want) {
			t.Errorf("got %q, want %q", got, c.want)
		}
	}
}
