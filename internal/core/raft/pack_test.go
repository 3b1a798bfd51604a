package raft

import (
	"reflect"
	"slices"
	"testing"

	"github.com/rafthost/raft-host/internal/base/packing"
)

// checkPacking requires a settled node to be the same once it is packed and unpacked.
func (h *testHost) checkPacking() {
	if !h.node.Settled() {
		return
	}
	want, packer := *h.node, packing.Packer(nil)
	h.node.Pack(packer)
	got := NewNode(quietEnv{h}, want.self, want.leaderOffset, Stored{State: want.HardState(), Snapshot: want.log.MetaAt(want.log.Last())})
	got.Pack(packing.Unpacker(packer.Packed()))
	// These count from the node's start, or are empty buffers.
	want.env, want.disk, want.log.evictedBytes, want.log.entries = got.env, got.disk, 0, nil
	if len(want.log.splits) == 0 {
		want.log.splits = nil
	}
	if want.lead != nil {
		lead := *want.lead
		want.lead, lead.followers = &lead, slices.Clone(lead.followers)
		for i := range lead.followers {
			lead.followers[i].disk, lead.followers[i].pace = nil, nil
		}
	}
	if h.c.packings++; !reflect.DeepEqual(*got, want) {
		h.c.fatalf("host %v packed\n%+v %+v\nand unpacked\n%+v %+v", h, want, want.lead, *got, got.lead)
	}
}

// quietEnv leaves the test's random numbers to the real node.
type quietEnv struct{ Env }

func (quietEnv) Random(int) int { return 0 }

func TestASettledNodeIsTheSameAfterPacking(t *testing.T) {
	c := newCluster(t.Fatalf)
	for _, line := range []string{"start ABC", "campaign A", "propose A x", "read A r", "transfer A B", "propose B y", "tick 5", "compact ABC"} {
		c.run(line)
	}
	if c.packings < 3 {
		t.Errorf("%d nodes were settled:\n%s", c.packings, &c.transcript)
	}
}

// A new field is lost at each unloading, unless Pack codes it or Settled requires it to be unset.
func TestPackKnowsEveryField(t *testing.T) {
	for kind, want := range map[reflect.Type]int{
		reflect.TypeFor[Node](): 23, reflect.TypeFor[Log](): 10, reflect.TypeFor[disk](): 6, reflect.TypeFor[leadership](): 10, reflect.TypeFor[follower](): 23,
	} {
		if kind.NumField() != want {
			t.Errorf("%v has %d fields, and pack.go was written for %d", kind, kind.NumField(), want)
		}
	}
}
