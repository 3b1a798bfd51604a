package controller

import (
	"errors"
	"math/rand/v2"
	"reflect"
	"testing"

	"github.com/rafthost/raft-host/shard"
)

func TestAMillionStatusesFitInOneCall(t *testing.T) {
	const sample, most, maxCallBytes = 20_000, 1_000_000, 64 << 20
	random, hosts := rand.New(rand.NewPCG(1, 2)), make([]shard.HostID, 9)
	for i := range hosts {
		hosts[i] = shard.HostID(random.Uint64())
	}
	statuses := make([]shard.Status, sample)
	for i := range statuses {
		s, index := &statuses[i], random.Uint64N(1<<30)
		*s = shard.Status{ID: shard.ID(1e9 + i), Kind: "rooms", Host: hosts[0], Term: random.Uint64N(100), Last: index, Commit: index, Applied: index}
		s.Membership.Voters = []shard.HostID{hosts[0], hosts[1+random.IntN(4)], hosts[5+random.IntN(4)]}
		for _, h := range s.Membership.Voters {
			s.Leader, s.Members = h, append(s.Members, shard.Progress{Host: h, Reachable: true})
		}
	}
	for _, q := range []listQuery{{only: []shard.ID{7}}, {compressed: true}} {
		request, err := q.encode()
		heard, decodeErr := decodeListQuery(request)
		reply, replyErr := heard.encodeReply(statuses)
		got, readErr := q.decodeReply(reply)
		if err := errors.Join(err, decodeErr, replyErr, readErr); err != nil || !reflect.DeepEqual(heard, q) || !reflect.DeepEqual(got, statuses) {
			t.Fatalf("%+v was heard as %+v, and gave %d statuses: %v", q, heard, len(got), err)
		}
		if bytes := len(reply) * (most / sample); q.compressed && bytes > maxCallBytes {
			t.Errorf("a million would take %d bytes", bytes)
		}
	}
}
