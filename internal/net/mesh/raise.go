package mesh

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"

	"google.golang.org/protobuf/proto"

	"github.com/rafthost/raft-host/internal/base/level"
	"github.com/rafthost/raft-host/internal/net/mesh/meshpb"
	"github.com/rafthost/raft-host/shard"
)

// Raise has the cluster agree on the most that any member supports. If a member
// supports less or does not answer, the error is a [shard.ErrNeedsUpgrade] that
// names it. Every step only moves stored numbers up, so Raise may be interrupted,
// repeated, and run on several hosts at once.
func (m *Mesh) Raise(ctx context.Context) error {
	if err := m.Ready(ctx); err != nil {
		return err
	}
	if st := m.current(); !st.agreed.Covers(st.upgradeTarget()) {
		if err := m.reachTarget(ctx); err != nil {
			return errors.Join(err, ctx.Err())
		}
	}
	// Gossip would spread the news too, but the caller may next use any host.
	ctx, cancel := context.WithTimeout(ctx, m.cfg.handshakeTimeout())
	defer cancel()
	var told sync.WaitGroup
	news := m.current().gossip(0)
	for _, p := range m.allPeers() {
		told.Go(func() { _ = p.tell(ctx, news) }) // a host that misses it hears when it returns
	}
	told.Wait()
	return nil
}

// upgradeTarget is the most that any member supports. It is above the first level, so that
// hosts which are held there are named even if all of them are.
func (s *state) upgradeTarget() level.Versions {
	upgradeTarget := level.Versions{Level: level.First + 1}
	for _, r := range s.members {
		if !r.removed {
			upgradeTarget = upgradeTarget.Max(r.supports)
		}
	}
	return upgradeTarget
}

func (m *Mesh) reachTarget(ctx context.Context) error {
	// The first round binds nobody, so that after a refusal every host can still go back.
	silent := m.askPromises(ctx, level.Oldest, m.allPeers())
	st := m.current()
	upgradeTarget := st.upgradeTarget()
	if err := st.checkUpgradable(upgradeTarget, silent); err != nil {
		return err
	}
	if err := m.update(func(st *state) error { return st.promise(upgradeTarget) }); err != nil {
		return err
	}
	// A host answers with every member that it knew when it promised, and admits no
	// older host afterwards. So once all the members known here have answered,
	// there is no other that a member has admitted and that can run an older binary.
	answered := map[shard.HostID]bool{m.id: true}
	for {
		var waiting []*peer
		err := m.update(func(st *state) error {
			waiting = slices.DeleteFunc(m.allPeers(), func(p *peer) bool { return answered[p.id] })
			if len(waiting) > 0 {
				return nil
			}
			return st.agree(upgradeTarget)
		})
		if err != nil || len(waiting) == 0 {
			return err
		}
		silent := m.askPromises(ctx, upgradeTarget, waiting)
		if err := m.current().checkUpgradable(upgradeTarget, silent); err != nil {
			return fmt.Errorf("%w; the other hosts may already be unable to go back", err)
		}
		for _, p := range waiting {
			answered[p.id] = true // or it was removed meanwhile
		}
	}
}

// checkUpgradable names the members that keep the cluster from a target, if any do.
func (s *state) checkUpgradable(upgradeTarget level.Versions, failures map[shard.HostID]error) error {
	var reasons []string
	for _, r := range s.list() {
		switch err := failures[r.ID]; {
		case r.Removed:
		case errors.Is(err, ErrUnreachable) || errors.Is(err, context.DeadlineExceeded):
			reasons = append(reasons, fmt.Sprintf("host %q did not answer, so start it or remove it", r.Name))
		case !r.Supports.Covers(upgradeTarget):
			reasons = append(reasons, fmt.Sprintf("host %q supports only %v", r.Name, r.Supports))
		case err != nil:
			reasons = append(reasons, fmt.Sprintf("host %q could not be asked (%v)", r.Name, err))
		}
	}
	if len(reasons) == 0 {
		return nil
	}
	return fmt.Errorf("cannot go to %v: %s: %w", upgradeTarget, strings.Join(reasons, "; "), shard.ErrNeedsUpgrade)
}

// askPromises asks peers for a promise, all at once, and returns their failures.
func (m *Mesh) askPromises(ctx context.Context, v level.Versions, peers []*peer) map[shard.HostID]error {
	ctx, cancel := context.WithTimeout(ctx, 2*m.cfg.handshakeTimeout())
	defer cancel()
	errs := make([]error, len(peers))
	var asking sync.WaitGroup
	for i, p := range peers {
		asking.Go(func() {
			// A connection to a host that has just restarted may fail once.
			for retry := (retryDelay{}); ; {
				if errs[i] = p.askPromise(ctx, v); !errors.Is(errs[i], ErrUnreachable) || p.life.Err() != nil || !retry.wait(ctx, nil) {
					return
				}
			}
		})
	}
	asking.Wait()
	failures := map[shard.HostID]error{}
	for i, p := range peers {
		failures[p.id] = errs[i]
	}
	return failures
}

// askPromise returns once the peer has stored a promise, and this host has stored
// the members that the peer knew by then. A host of level 1 has no such handler.
func (p *peer) askPromise(ctx context.Context, v level.Versions) error {
	request, err := proto.Marshal(encodeVersions(v))
	if err != nil {
		return err
	}
	reply, err := p.call(ctx, p.ownCalls, routePromise, request)
	if err == nil {
		_, err = p.m.serveGossip(ctx, p.id, reply)
	}
	return err
}

func (m *Mesh) servePromise(_ context.Context, from shard.HostID, request []byte) ([]byte, error) {
	var asked meshpb.Versions
	if err := proto.Unmarshal(request, &asked); err != nil {
		return nil, err
	}
	err := m.update(func(st *state) error { return cmp.Or(st.checkNotRemoved(from), st.promise(versionsOf(&asked))) })
	if err != nil {
		return nil, err
	}
	return proto.Marshal(m.current().gossip(0))
}
