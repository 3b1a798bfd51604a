package main

import (
	"context"
	"flag"
	"fmt"
	"math/rand/v2"
	"time"

	"github.com/rafthost/raft-host/internal/testing/harness/netns"
)

func compressionCommand(flags *flag.FlagSet) func(context.Context, *env) error {
	d := flags.Duration("duration", 8*time.Second, "how long each snapshot is written for")
	chosen := linksFlag(flags, "bridge", "lossy", "narrow")
	return func(ctx context.Context, e *env) error {
		network, err := netns.New(2)
		if err != nil {
			return err
		}
		defer network.Close()
		rows := table{{"link", "data", "with compression against without: bytes sent", "rate", "CPU for each byte"}}
		for _, link := range *chosen {
			for i, data := range [][]byte{jsonRecords(), randomBytes()} {
				name := []string{"JSON", "random"}[i]
				e.progress("%s link, %s data", link.name, name)
				t := transfer{network: network, link: link.Link, transport: e.transport, data: data, duration: *d}
				off, err := t.run(ctx)
				if err != nil {
					return err
				}
				t.compress = true
				on, err := t.run(ctx)
				if err != nil {
					return err
				}
				size := float64(on.WrittenBytes) / float64(off.WrittenBytes)
				cpu := none // over a link, most of it is the forwarder's
				if link.Link == (netns.Link{}) {
					cpu = times(on.cpu.Seconds() / off.cpu.Seconds() / size)
				}
				rows.add(link.name, name, times(float64(on.SentBytes)/float64(off.SentBytes)/size), times(on.rate()/off.rate()), cpu)
			}
		}
		return rows.print(e.out)
	}
}

// jsonRecords returns keys and JSON values whose fields are random.
func jsonRecords() (data []byte) {
	r := rand.New(rand.NewPCG(1, 2))
	states := []string{"new", "paid", "shipped", "returned"}
	for len(data) < sampleBytes {
		data = fmt.Appendf(data, `order/%08d{"id":"%016x","customer":%d,"state":%q,"created":%q,"items":[{"sku":"A-%05d","quantity":%d,"cents":%d}]}`,
			r.IntN(1e8), r.Uint64(), r.IntN(1e6), states[r.IntN(len(states))], time.Unix(1.7e9+r.Int64N(3e7), 0).UTC().Format(time.RFC3339),
			r.IntN(1e5), 1+r.IntN(5), r.IntN(1e5))
	}
	return data
}
