package main

import (
	"context"
	"encoding/binary"
	"errors"
	"flag"
	"fmt"
	"io"
	"log/slog"
	"math/rand/v2"
	"os"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/rafthost/raft-host/internal/testing/harness/netns"
	"github.com/rafthost/raft-host/snapshotstream"
	"github.com/rafthost/raft-host/transport"
	"github.com/rafthost/raft-host/transport/identity"
	"github.com/rafthost/raft-host/transport/quic"
	"github.com/rafthost/raft-host/transport/tcp"
)

const congestionSetting = "/proc/sys/net/ipv4/tcp_congestion_control"

type namedLink struct {
	name string
	netns.Link
}

var links = []namedLink{
	{"bridge", netns.Link{}},
	{"long", netns.Link{RTT: netns.LongLink.RTT}},
	{"lossy", netns.LongLink},
	{"narrow", netns.Link{RTT: netns.LongLink.RTT, BytesPerSecond: 4 << 20, Queue: 200 * time.Millisecond}},
	{"shallow", netns.Link{RTT: netns.LongLink.RTT, BytesPerSecond: 4 << 20, Queue: 10 * time.Millisecond}},
}

// linksFlag declares a flag that picks some of the links by name.
func linksFlag(flags *flag.FlagSet, names ...string) *[]namedLink {
	var chosen []namedLink
	choose := func(list string) error {
		chosen = nil
		for name := range strings.SplitSeq(list, ",") {
			i := slices.IndexFunc(links, func(l namedLink) bool { return l.name == name })
			if i < 0 {
				return fmt.Errorf("%q is not bridge, long, lossy, narrow or shallow", name)
			}
			chosen = append(chosen, links[i])
		}
		return nil
	}
	byDefault := strings.Join(names, ",")
	_ = choose(byDefault) // the names are this program's own
	flags.Func("links", "`LIST` of links, of bridge, long, lossy, narrow and shallow (default "+byDefault+")", choose)
	return &chosen
}

func longLinkCommand(flags *flag.FlagSet) func(context.Context, *env) error {
	d := flags.Duration("duration", 30*time.Second, "how long each snapshot is written for")
	chosen := linksFlag(flags, "long", "lossy", "narrow", "shallow")
	rtt := flags.Duration("rtt", netns.LongLink.RTT, "the round trip of the links that have one")
	congestion := flags.String("congestion", "", "TCP's congestion control, by `NAME`, if not the kernel's default")
	return func(ctx context.Context, e *env) error {
		network, err := netns.New(2)
		if err != nil {
			return err
		}
		defer network.Close()
		algorithm, err := useCongestionControl(network, *congestion)
		if err != nil {
			return err
		}
		rows, card := table{{"link", "transport", "snapshot", "packets lost", "control lane's round trip, p50", "p99"}}, newScorecard()
		card.note("TCP's congestion control", algorithm)
		for _, link := range *chosen {
			if link.RTT > 0 {
				link.RTT = *rtt
			}
			rates := map[string]float64{}
			for _, kind := range []string{"quic", "tcp"} {
				e.progress("%s link, %s", link.name, kind)
				f, err := (transfer{network: network, link: link.Link, transport: kind, data: randomBytes(), duration: *d}).run(ctx)
				if err != nil {
					return err
				}
				rates[kind] = f.rate()
				rows.add(link.name, kind, mebibytes(int64(f.rate()))+"/s", percent(f.lost), millis(f.p50), millis(f.p99))
			}
			figure, ratio := "QUIC's rate against TCP's, "+link.name+" link", rates["quic"]/rates["tcp"]
			if link.Loss > 0 {
				card.atLeast(figure, ratio, 0.5)
			} else {
				card.note(figure, times(ratio))
			}
		}
		return card.printAfter(e.out, rows)
	}
}

// useCongestionControl sets TCP's algorithm in the network's own namespaces, unless
// name is empty, and returns the one in force.
func useCongestionControl(network *netns.Network, name string) (string, error) {
	var inForce []byte
	for _, m := range network.Machines {
		if err := m.Do(func() (err error) {
			if name != "" {
				if err := os.WriteFile(congestionSetting, []byte(name), 0); err != nil {
					return fmt.Errorf("%q must be in net.ipv4.tcp_allowed_congestion_control: %w", name, err)
				}
			}
			inForce, err = os.ReadFile(congestionSetting)
			return err
		}); err != nil {
			return "", err
		}
	}
	return strings.TrimSpace(string(inForce)), nil
}

// sampleBytes is far more than a chunk, so compression gains nothing by its repetition.
const sampleBytes = 1 << 20

func randomBytes() []byte {
	data := make([]byte, sampleBytes)
	_, _ = rand.NewChaCha8([32]byte{}).Read(data) // it never fails
	return data
}

// A transfer is one snapshot stream with a host's limits, from the first machine of a
// network to the second, on new transports. It repeats its data for a duration.
type transfer struct {
	network   *netns.Network
	link      netns.Link
	transport string
	compress  bool
	data      []byte
	duration  time.Duration
}

type transferFigures struct {
	snapshotstream.Progress
	// elapsed is from the first dial to the receiver's verdict, and cpu is this process's.
	elapsed, cpu time.Duration
	lost         float64
	// p50 and p99 are of round trips on the control lane meanwhile.
	p50, p99 time.Duration
}

func (f transferFigures) rate() float64 { return float64(f.WrittenBytes) / f.elapsed.Seconds() }

func (t transfer) run(ctx context.Context) (f transferFigures, err error) {
	if err := t.network.SetLink(t.link); err != nil {
		return f, err
	}
	id, err := identity.FromKey(identity.GenerateKey())
	if err != nil {
		return f, err
	}
	var tasks sync.WaitGroup
	defer tasks.Wait()
	var ends [2]transport.Transport
	for i, m := range t.network.Machines {
		if err := m.Do(func() (err error) {
			if quiet := slog.New(slog.DiscardHandler); t.transport == "quic" {
				ends[i], err = quic.Config{Logger: quiet}.Listen(m.IP+":0", id)
			} else {
				ends[i], err = tcp.Config{Logger: quiet}.Listen(m.IP+":0", id)
			}
			return err
		}); err != nil {
			return f, err
		}
		defer ends[i].Close()
	}
	tasks.Go(func() { receiveSnapshots(ctx, ends[1]) })
	dial := func(ctx context.Context, lane transport.Lane) (conn transport.Conn, err error) {
		err = t.network.Machines[0].Do(func() (err error) {
			conn, err = ends[0].Dial(ctx, ends[1].Addr(), lane)
			return err
		})
		return conn, err
	}
	control, err := dial(ctx, transport.Control)
	if err != nil {
		return f, err
	}
	trips := make(chan []time.Duration, 1)
	tasks.Go(func() { trips <- timeRoundTrips(control) })

	countsBefore, cpuBefore, began := t.network.LinkCounts(), cpuTime(), time.Now()
	f.Progress, err = t.send(ctx, func(ctx context.Context) (io.ReadWriteCloser, error) { return dial(ctx, transport.Bulk) })
	f.elapsed, f.cpu = time.Since(began), cpuTime()-cpuBefore
	counts := t.network.LinkCounts()
	dropped := counts.Dropped - countsBefore.Dropped
	f.lost = float64(dropped) / float64(max(1, dropped+counts.Passed-countsBefore.Passed))
	_ = control.Close() // which ends the round trips
	if times := <-trips; len(times) > 0 {
		slices.Sort(times)
		f.p50, f.p99 = times[len(times)/2], times[len(times)*99/100]
	}
	return f, err
}

func (t transfer) send(ctx context.Context, dial func(context.Context) (io.ReadWriteCloser, error)) (snapshotstream.Progress, error) {
	w, err := snapshotstream.NewSender(snapshotstream.Config{Compress: t.compress}).Open(ctx, dial, nil)
	if err != nil {
		return snapshotstream.Progress{}, err
	}
	defer w.Abort()
	for end := time.Now().Add(t.duration); err == nil && time.Now().Before(end); {
		_, err = w.Write(t.data)
	}
	if err == nil {
		err = w.Close()
	}
	if n := w.Progress().Resumes; n > 0 {
		err = errors.Join(err, fmt.Errorf("the snapshot's connection broke %d times", n))
	}
	return w.Progress(), err
}

// receiveSnapshots checks and discards snapshots, and echoes the control lane, until the
// transport closes.
func receiveSnapshots(ctx context.Context, t transport.Transport) {
	var tasks sync.WaitGroup
	defer tasks.Wait()
	receiver := snapshotstream.NewReceiver(snapshotstream.Config{})
	defer receiver.Close()
	for {
		conn, err := t.Accept(ctx)
		if err != nil {
			return
		}
		tasks.Go(func() {
			if conn.Lane() == transport.Control {
				_, _ = io.Copy(conn, conn)
				return
			}
			// The sender hears of any failure.
			_ = receiver.Serve(conn, "sender", func(_ []byte, r io.Reader) error {
				_, err := io.Copy(io.Discard, r)
				return err
			})
		})
	}
}

// timeRoundTrips sends the time every 50 ms and reads its echo, until conn closes.
func timeRoundTrips(conn transport.Conn) (times []time.Duration) {
	began := time.Now()
	var sending sync.WaitGroup
	defer sending.Wait()
	sending.Go(func() {
		for binary.Write(conn, binary.BigEndian, time.Since(began)) == nil {
			time.Sleep(50 * time.Millisecond)
		}
	})
	for sent := time.Duration(0); binary.Read(conn, binary.BigEndian, &sent) == nil; {
		times = append(times, time.Since(began)-sent)
	}
	return times
}
