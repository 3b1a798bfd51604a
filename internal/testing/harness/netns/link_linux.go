package netns

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"os"
	"os/exec"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
)

// A Link describes the path between any two machines. The zero value is the bridge.
type Link struct {
	// RTT is added to each round trip, half on each way.
	RTT time.Duration
	// Loss is the share of packets, from 0 to 1, that is dropped at random on each way.
	Loss float64
	// MTU, unless zero, is the largest packet that passes. Senders are not told.
	MTU int
	// BytesPerSecond, unless zero, bounds what each machine sends. A packet that
	// would wait for longer than Queue is dropped.
	BytesPerSecond int
	Queue          time.Duration
}

// LongLink is a link between continents that loses packets without being congested.
var LongLink = Link{RTT: 80 * time.Millisecond, Loss: 0.01}

const (
	tunName = "far"
	// maxDelayedPackets bounds one machine's packets on their way, to about 30 MB.
	maxDelayedPackets = 20_000
)

// SetLink changes the path between the machines, also under open connections. The
// hub's traffic stays on the bridge, and faults of [Machine.Drop] apply as well.
//
// Not every kernel has netem, so the packets pass through TUN devices and this process.
func (n *Network) SetLink(link Link) error {
	if n.forwarder == nil {
		f, err := newForwarder(n.Machines)
		if err != nil {
			return fmt.Errorf("%w: a link needs /dev/net/tun: %w", ErrUnavailable, err)
		}
		n.forwarder = f
	}
	n.forwarder.link.Store(&link)
	device := tunName
	if link == (Link{}) {
		device = "eth0"
	}
	for _, m := range n.Machines {
		var routes strings.Builder
		for _, to := range n.Machines {
			if to != m {
				fmt.Fprintf(&routes, "route replace %s/32 dev %s src %s\n", to.IP, device, m.IP)
			}
		}
		if _, err := m.run(exec.Command("ip", "-batch", "-"), routes.String()); err != nil {
			return err
		}
	}
	return nil
}

// LinkCounts returns what became of all the packets that were sent over a [Link].
func (n *Network) LinkCounts() Counts {
	if n.forwarder == nil {
		return Counts{}
	}
	return Counts{Passed: int(n.forwarder.passed.Load()), Dropped: int(n.forwarder.dropped.Load())}
}

// A forwarder carries packets between the machines' TUN devices.
type forwarder struct {
	link            atomic.Pointer[Link]
	devices         map[netip.Addr]*os.File
	passed, dropped atomic.Int64
	tasks           sync.WaitGroup
}

type delayedPacket struct {
	data []byte
	to   *os.File
	due  time.Time
}

func newForwarder(machines []*Machine) (*forwarder, error) {
	f := &forwarder{devices: map[netip.Addr]*os.File{}}
	f.link.Store(new(Link))
	for _, m := range machines {
		device, err := m.openTUN()
		if err != nil {
			f.close()
			return nil, err
		}
		f.devices[netip.MustParseAddr(m.IP)] = device
	}
	for _, device := range f.devices {
		delayed := make(chan delayedPacket, maxDelayedPackets)
		f.tasks.Go(func() { f.take(device, delayed) })
		f.tasks.Go(func() { f.deliver(delayed) })
	}
	return f, nil
}

func (m *Machine) openTUN() (*os.File, error) {
	request, err := unix.NewIfreq(tunName)
	if err != nil {
		return nil, err
	}
	request.SetUint16(unix.IFF_TUN | unix.IFF_NO_PI)
	var fd int
	if err := m.Do(func() (err error) {
		fd, err = unix.Open("/dev/net/tun", unix.O_RDWR|unix.O_NONBLOCK|unix.O_CLOEXEC, 0)
		return err
	}); err != nil {
		return nil, err
	}
	// Go can poll the descriptor only once it has a device.
	err = unix.IoctlIfreq(fd, unix.TUNSETIFF, request)
	device := os.NewFile(uintptr(fd), tunName)
	if err == nil {
		_, err = m.run(exec.Command("ip", "link", "set", "dev", tunName, "txqueuelen", fmt.Sprint(maxDelayedPackets), "up"), "")
	}
	if err != nil {
		return nil, errors.Join(err, device.Close())
	}
	return device, nil
}

// take decides the fate of each packet that one machine sends, until its device closes.
func (f *forwarder) take(device *os.File, delayed chan<- delayedPacket) {
	defer close(delayed)
	var busyUntil time.Time
	for buffer := make([]byte, 1<<16); ; {
		size, err := device.Read(buffer)
		if err != nil {
			return
		}
		if size < 20 || buffer[0]>>4 != 4 {
			continue // not IPv4
		}
		link, now, to := f.link.Load(), time.Now(), f.devices[netip.AddrFrom4([4]byte(buffer[16:20]))]
		wait := max(busyUntil.Sub(now), 0)
		if to == nil || link.MTU > 0 && size > link.MTU || wait > link.Queue || rand.Float64() < link.Loss || len(delayed) == cap(delayed) {
			f.dropped.Add(1)
			continue
		}
		if link.BytesPerSecond > 0 {
			wait += time.Duration(size) * time.Second / time.Duration(link.BytesPerSecond)
			busyUntil = now.Add(wait)
		}
		f.passed.Add(1)
		delayed <- delayedPacket{slices.Clone(buffer[:size]), to, now.Add(wait + link.RTT/2)}
	}
}

func (f *forwarder) deliver(delayed <-chan delayedPacket) {
	for p := range delayed {
		time.Sleep(time.Until(p.due))
		_, _ = p.to.Write(p.data) // it fails once the network is closed
	}
}

func (f *forwarder) close() {
	for _, device := range f.devices {
		_ = device.Close() // packets may be lost
	}
	f.tasks.Wait()
}
