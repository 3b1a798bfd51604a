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
	"slices"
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
	// maxRequests bounds the records of requests that a host sends. In a large cluster the
	// hosts share allRequests, but each may send minRequests, which is as far as thin can go.
	minRequests, maxRequests, allRequests = 256, 4096, 1 << 15
	// allRecords bounds the records of each other kind that all hosts send together.
	allRecords = 1 << 19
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
	// ahead is how far its clock was found to be ahead of the asker's.
	ahead time.Duration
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
	// Hosts is how many are asked. Gather sets it and Now.
	Hosts int
}

// A Part is some of the kinds of record.
type Part uint8

// The parts.
const (
	Counts Part = iota + 1 // the seconds
	Causes                 // all but the requests
	Clock                  // nothing but the time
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
	q.Hosts = len(hosts)
	var calls sync.WaitGroup
	for i := range hosts {
		if h := &hosts[i]; h.Live && h.Version != "" {
			calls.Go(func() { h.gather(ctx, call, q) })
		}
	}
	calls.Wait()
}

func (h *Host) gather(ctx context.Context, call Caller, q Query) {
	// Records are slowest to come from a host that is in trouble, and a slow answer says
	// little about its clock. So the clock is also asked for alone.
	var clock reply
	var probe sync.WaitGroup
	if q.Only != Counts && q.Only != Clock {
		probe.Go(func() { clock = ask(ctx, call, h.ID, Query{Only: Clock}) })
	}
	r := ask(ctx, call, h.ID, q)
	if probe.Wait(); r.records == nil {
		return
	}
	if h.Records, h.ahead = r.records, r.ahead; clock.records != nil && clock.took < r.took {
		h.ahead = clock.ahead
	}
	h.Records.Shift(-h.ahead)
}

// A reply has no records if the host gave none that could be read.
type reply struct {
	records     *journal.Records
	took, ahead time.Duration
}

func ask(ctx context.Context, call Caller, to shard.HostID, q Query) reply {
	q.Now = time.Now().UnixNano()
	var request bytes.Buffer
	_ = gob.NewEncoder(&request).Encode(q) // it has only numbers
	b, err := call(ctx, to, CallName, request.Bytes())
	answered, records := time.Now().UnixNano(), new(journal.Records)
	if err != nil || gob.NewDecoder(bytes.NewReader(b)).Decode(records) != nil {
		return reply{}
	}
	records.Requests = slices.DeleteFunc(records.Requests, func(r journal.Request) bool { return r.Count <= 0 || r.Duration() == 0 })
	return reply{records, time.Duration(answered - q.Now), ClockSkew(q.Now, records.Now, answered)}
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
	if q.Only == Causes {
		records.Requests = nil
	}
	hosts := max(q.Hosts, 1)
	records.Requests = thin(records.Requests, min(max(allRequests/hosts, minRequests), maxRequests))
	records.KeepLatest(allRecords / hosts)
	var b bytes.Buffer
	err := gob.NewEncoder(&b).Encode(records)
	return b.Bytes(), err
}

// thin merges like requests that are near in time, until the list is short enough.
func thin(requests []journal.Request, limit int) []journal.Request {
	for run := 256; len(requests) > limit; run *= 2 {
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
