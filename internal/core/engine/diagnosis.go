package engine

import (
	"context"
	"errors"
	"slices"
	"strings"

	"github.com/rafthost/raft-host/internal/core/codec"
	"github.com/rafthost/raft-host/internal/core/raft"
	"github.com/rafthost/raft-host/shard"
)

// A diagnosis says why a shard does not answer, for the calls that give up on it. It
// never changes once a call has it.
type diagnosis struct {
	findings []string
	causes   []error
}

func (d *diagnosis) add(cause error, text string) {
	if text == "" {
		return
	}
	d.findings = append(d.findings, text)
	if cause != nil {
		d.causes = append(d.causes, cause)
	}
}

// explain returns the error of a call that ended for a reason, such as its deadline,
// after it met an obstacle, which may be nil. The text gives the findings in place of
// the vaguer "no leader" and "context deadline exceeded", and errors.Is finds all.
func (d *diagnosis) explain(reason, obstacle error) error {
	text := strings.Join(d.findings, "; ")
	if obstacle != nil && !errors.Is(obstacle, shard.ErrNoLeader) {
		text = obstacle.Error() + ": " + text
	}
	if !errors.Is(reason, context.DeadlineExceeded) {
		text = reason.Error() + " (" + text + ")"
	}
	return &codec.RemoteError{Text: text, Cause: errors.Join(append([]error{reason, obstacle}, d.causes...)...)}
}

// A refusal is a host's reason for turning an attempt down.
type refusal struct {
	from shard.HostID
	code codec.Code
	text string
	tick uint64
}

const (
	// refusalTicks is how long a refusal counts.
	refusalTicks = 3 * raft.ElectionTicks
	// maxRefusalBytes bounds the text of one, which may quote the application.
	maxRefusalBytes = 1 << 10
)

// refusals are a route's evidence for its diagnosis.
type refusals struct {
	// latest has at most one for each host.
	latest []refusal
	// diagnosis is nil if nothing is known to be wrong. It holds until the tick expires.
	diagnosis *diagnosis
	expires   uint64
}

// note takes a host's refusal, which replaces whatever that host said before.
func (cs *refusals) note(from shard.HostID, r *codec.Reply, tick uint64) {
	i := slices.IndexFunc(cs.latest, func(c refusal) bool { return c.from == from })
	switch c := (refusal{from, r.Code, firstLine(string(r.Data)), tick}); {
	case i < 0 && c.text == "":
		return
	case i < 0:
		cs.latest = append(cs.latest, c)
	case c.text == "":
		cs.latest = slices.Delete(cs.latest, i, i+1)
	case c.text == cs.latest[i].text:
		cs.latest[i].tick = tick
		return
	default:
		cs.latest[i] = c
	}
	cs.expires = 0
}

// firstLine leaves out the stack that follows a panic's value.
func firstLine(text string) string {
	line, _, _ := strings.Cut(text[:min(len(text), maxRefusalBytes)], "\n")
	return line
}

// diagnose returns what is wrong with a route's shard, or nil. It looks once a tick,
// and again when a host complains of something new.
func (r *router) diagnose(rt *route) *diagnosis {
	cs := &rt.refusals
	if r.w.ticks < cs.expires {
		return cs.diagnosis
	}
	cs.latest = slices.DeleteFunc(cs.latest, func(c refusal) bool { return r.w.ticks-c.tick >= refusalTicks })
	var d diagnosis
	d.add(shard.ErrNoQuorum, r.missingQuorum(rt))
	d.add(shard.ErrStuck, r.whereStuck(rt))
	r.addFailures(&d, rt)
	if len(d.findings) == 0 && rt.replica == nil && rt.leaderlessTicks >= raft.ElectionTicks {
		d.add(nil, r.unreachableHosts())
	}
	cs.diagnosis, cs.expires = nil, r.w.ticks+1
	if len(d.findings) > 0 {
		cs.diagnosis = &diagnosis{d.findings, d.causes}
	}
	return cs.diagnosis
}

// withCode returns the text of the latest refusal with a code, if there is one.
func (cs *refusals) withCode(code codec.Code) string {
	var latest refusal
	for _, c := range cs.latest {
		if c.code == code && c.tick >= latest.tick {
			latest = c
		}
	}
	return latest.text
}

func (r *router) missingQuorum(rt *route) string {
	if m := r.local(rt); m != nil && m.Log().Last() != 0 {
		return m.MissingQuorum()
	}
	return rt.refusals.withCode(codec.CodeNotLeader)
}

func (r *router) whereStuck(rt *route) string {
	if text := rt.refusals.withCode(codec.CodeNotYet); text != "" {
		return text
	}
	// A follower's hang is in the way only of the calls that wait on it. But if the
	// leader has long been silent it may have hung too, and one of level 1 cannot say so.
	if m := r.local(rt); m != nil && m.Blocked() {
		waiting := m.Leading() || rt.leaderlessTicks >= raft.ElectionTicks
		rt.others.each(func(c *Call) { waiting = waiting || c.target == r.w.self })
		if waiting {
			return m.WhereStuck()
		}
	}
	return ""
}

// addFailures names the replicas that have failed, together if for the same reason.
func (r *router) addFailures(d *diagnosis, rt *route) {
	failures := slices.DeleteFunc(slices.Clone(rt.refusals.latest), func(c refusal) bool { return c.code != codec.CodeNotHere })
	// This host's own failure is no obstacle while the other members serve.
	if m := rt.replica; m != nil && !m.Running() &&
		(len(failures) > 0 || rt.leaderlessTicks >= raft.ElectionTicks || len(m.Log().Config().Members) == 1) {
		failures = slices.DeleteFunc(failures, func(c refusal) bool { return c.from == r.w.self })
		failures = append(failures, refusal{from: r.w.self, text: firstLine(m.Status().Failure)})
	}
	for len(failures) > 0 {
		var hosts []shard.HostID
		text := failures[0].text
		failures = slices.DeleteFunc(failures, func(c refusal) bool {
			if c.text == text {
				hosts = append(hosts, c.from)
			}
			return c.text == text
		})
		if _, reason, ok := strings.Cut(text, ": "); ok {
			text = reason // the call's error names the shard already
		}
		d.add(shard.ErrReplicaFailed, shard.ErrReplicaFailed.Error()+" on "+r.w.engine.shared.NameHosts(hosts...)+": "+text)
	}
}

// unreachableHosts names the hosts that could not be asked for a shard with no replica here.
func (r *router) unreachableHosts() string {
	var hosts []shard.HostID
	for _, l := range r.w.links.all {
		if !l.peer.live() {
			hosts = append(hosts, l.id)
		}
	}
	if len(hosts) == 0 {
		return ""
	}
	return "no leader answers, and " + r.w.engine.config.HostName(r.w.self) + " cannot reach " + r.w.engine.shared.NameHosts(hosts...)
}
