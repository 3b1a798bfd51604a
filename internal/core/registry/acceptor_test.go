package registry

import (
	"testing"

	"google.golang.org/protobuf/proto"

	"github.com/rafthost/raft-host/internal/core/wire"
)

// serve gives a request to the first host, and then cuts its power if asked to.
func (w *world) serve(q *wire.RegistryRequest, crash bool) *wire.RegistryReply {
	w.t.Helper()
	n, reply := w.nodes[0], new(wire.RegistryReply)
	b, err := n.registry.Serve(n.ctx, marshal(q))
	if err == nil {
		err = proto.Unmarshal(b, reply)
	}
	if err != nil {
		w.t.Fatal(err)
	}
	if crash {
		w.do(func() { w.crash(n); w.start(n) })
	}
	return reply
}

func (w *world) accepts(b ballot) bool {
	proposal := []*wire.Registration{recordToWire(1, record{claim: Claim{Origin: Created}})}
	return len(w.serve(&wire.RegistryRequest{Step: stepAccept, Ballot: uint64(b), Registrations: proposal}, true).GetRegistrations()) == 0
}

func TestPromisesAndVotesSurviveACrashButNotARecovery(t *testing.T) {
	withWorld(t, 0, 1, func(w *world) {
		w.serve(&wire.RegistryRequest{Step: stepPrepare, Ballot: 7, Shards: []uint64{1}}, true)
		if w.accepts(6) || !w.accepts(7) {
			t.Error("the promise was not kept")
		}
		look := &wire.RegistryRequest{Step: stepLook, Shards: []uint64{1}}
		w.cluster++
		if got := w.serve(look, true).GetRegistrations(); len(got) != 1 || got[0].GetAccepted() != 7 {
			t.Errorf("after a crash the record is %v", got)
		}
		if got := w.serve(look, false); len(got.GetRegistrations()) > 0 || got.GetAcceptors().GetBallot() != 0 {
			t.Errorf("a new cluster inherits %v", got)
		}
	})
}

func TestANewAcceptorKeepsThePromisesOfTheOld(t *testing.T) {
	withWorld(t, 0, 1, func(w *world) {
		w.serve(&wire.RegistryRequest{Step: stepMerge, Registrations: []*wire.Registration{recordToWire(1, record{promised: 7})}}, false)
		if w.accepts(6) {
			t.Error("the promise was not kept")
		}
	})
}

// The first of two updates may have opened the new acceptors on other hosts.
func TestAHostThatWasSealedTwiceIsNotResumed(t *testing.T) {
	withWorld(t, 0, 1, func(w *world) {
		w.serve(&wire.RegistryRequest{Step: stepSeal, Ballot: 5, Hosts: []uint64{1}}, false)
		w.serve(&wire.RegistryRequest{Step: stepSeal, Ballot: 6, Hosts: []uint64{1}}, false)
		reply := w.serve(&wire.RegistryRequest{Step: stepResume, Ballot: 6}, false)
		if voters, _ := (replies{1: reply}).quorum(); len(voters) > 0 || w.accepts(9) {
			t.Error("the host takes part again")
		}
	})
}
