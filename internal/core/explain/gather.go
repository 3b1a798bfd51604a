// Package explain says why requests were slow, from the journals of a cluster's hosts.
//
// It lays each slow request out in stages (way.go), finds for each stage the record that
// covers it (blame.go, load.go and links.go), and adds up the requests that share a cause
// (report.go). The records are matched by time, so a wait is blamed on the host where
// something slow happened meanwhile, and not on the host that waited.
package explain

import (
	"bytes"
	"context"
	"encoding/gob"
	"fmt"
	"sync"
	"time"

	"github.com/rafthost/raft-host/internal/core/journal"
	"github.com/rafthost/raft-host/shard"
)

const (
	// CallName is the name under which a host answers [Gather].
	CallName = "observe.journal"
	// callTimeout bounds the wait for a host that seems live but may not be.
	callTimeout = 2 * time.Second
	// margin is how far around a request its causes are looked for.
	margin = 5 * time.Second
	// maxRequests is about how many records of requests a host sends.
	maxRequests = 4096
)

// A Host is a member of the cluster, and what it has recorded.
type Host struct {
	ID   shard.HostID
	Name string
	Live bool
	// Version is empty for the first release, which keeps no journal and is not asked for one.
	Version string
	// Records is nil unless the host answered. Its times are by the asker's clock.
	Records *journal.Records
}

// A Caller runs a handler on a host.
type Caller func(ctx context.Context, to shard.HostID, name string, request []byte) ([]byte, error)

// A Query says which records are wanted.
type Query struct {
	// Window is by the asker's clock, which read Now.
	Window journal.Interval
	Now    journal.Instant
	// Only, unless zero, leaves part of the records out.
	Only Part
}

// A Part is some of the kinds of record.
type Part uint8

// The parts.
const (
	Counts Part = iota + 1 // the seconds
	Causes                 // all but the requests
)

// Last returns the window that ends now. One that is far longer than records last is shortened.
func Last(d time.Duration) journal.Interval {
	now := time.Now().UnixNano()
	return journal.Interval{Start: now - journal.Instant(min(d, 2*journal.Retention)), End: now}
}

// Gather asks the live hosts for their records, and fills them in.
func Gather(ctx context.Context, call Caller, hosts []Host, q Query) {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	q.Now = time.Now().UnixNano()
	var request bytes.Buffer
	_ = gob.NewEncoder(&request).Encode(q) // it has only numbers
	var calls sync.WaitGroup
	for i := range hosts {
		if h := &hosts[i]; h.Live && h.Version != "" {
			calls.Go(func() {
				reply, err := call(ctx, h.ID, CallName, request.Bytes())
				answered, records := time.Now().UnixNano(), new(journal.Records)
				if err == nil && gob.NewDecoder(bytes.NewReader(reply)).Decode(records) == nil {
					records.Shift(-ClockSkew(q.Now, records.Now, answered))
					h.Records = records
				}
			})
		}
	}
	calls.Wait()
}

// ClockSkew returns how far a peer's clock is ahead. It is zero unless the peer
// is provably off, since the estimate's error is up to half of the call's time.
func ClockSkew(asked, theirs, answered journal.Instant) time.Duration {
	if asked <= theirs && theirs <= answered {
		return 0
	}
	return time.Duration(theirs - (asked + (answered-asked)/2))
}

// Answer serves one request of [Gather].
func Answer(request []byte, read func(journal.Interval, Part) journal.Records) ([]byte, error) {
	var q Query
	if err := gob.NewDecoder(bytes.NewReader(request)).Decode(&q); err != nil {
		return nil, fmt.Errorf("a query of the journal: %w", err)
	}
	ahead := time.Now().UnixNano() - q.Now
	records := read(journal.Interval{Start: q.Window.Start + ahead, End: q.Window.End + ahead}.Widen(margin), q.Only)
	if records.Requests = thin(records.Requests); q.Only == Causes {
		records.Requests = nil
	}
	var reply bytes.Buffer
	err := gob.NewEncoder(&reply).Encode(records)
	return reply.Bytes(), err
}

// thin merges like requests that are near in time, until the list is short enough.
func thin(requests []journal.Request) []journal.Request {
	for run := 256; len(requests) > maxRequests; run *= 2 {
		var kept []journal.Request
		for rest := requests; len(rest) > 0; rest = rest[min(run, len(rest)):] {
			var like journal.SlowRequests
			for _, r := range rest[:min(run, len(rest))] {
				like.Add(r)
			}
			kept = append(kept, like.List...)
		}
		requests = kept
	}
	return requests
}
