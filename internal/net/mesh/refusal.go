package mesh

import (
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/rafthost/raft-host/internal/net/mesh/meshpb"
	"github.com/rafthost/raft-host/shard"
	"github.com/rafthost/raft-host/transport"
)

const maxRefusalBytes = 1024

// refuse words a refusal. Both hosts log it, so it names them, and never says
// "you" or "this host".
func refuse(reason meshpb.Reason, format string, args ...any) *meshpb.Refusal {
	return &meshpb.Refusal{Reason: reason, Text: plain(fmt.Sprintf(format, args...), maxRefusalBytes)}
}

// plain makes a peer's text short, and harmless on a terminal.
func plain(s string, limit int) string {
	if !printable(s) {
		s = strconv.Quote(s)
	}
	return strings.ToValidUTF8(s[:min(len(s), limit)], "")
}

// checkSender checks that a hello is well formed, and that its sender is who it says.
func checkSender(conn transport.Conn, h *meshpb.Hello) *meshpb.Refusal {
	if max(h.GetMinVersion(), minVersion) > min(h.GetMaxVersion(), maxVersion) {
		return refuse(meshpb.Reason_REASON_VERSION, "no protocol version in common: one host speaks %d to %d, and the other %d to %d; upgrade the older",
			h.GetMinVersion(), h.GetMaxVersion(), minVersion, maxVersion)
	}
	if err := checkMember(h.GetFrom()); err != nil {
		return refuse(meshpb.Reason_REASON_MALFORMED, "malformed hello: %v", err)
	}
	if err := conn.VerifyPeer(h.GetFrom().GetName()); err != nil {
		return refuse(meshpb.Reason_REASON_CREDENTIALS, "the credentials are not those of host %q: %v", h.GetFrom().GetName(), err)
	}
	return nil
}

// checkTarget checks that a dial reached the host that it was meant for.
func checkTarget(want target, got record) *meshpb.Refusal {
	switch {
	case want.name != "" && want.name != got.name:
		return refuse(meshpb.Reason_REASON_NAME, "the address of host %q is answered by host %q", want.name, got.name)
	case want.id != 0 && want.id != got.id:
		return refuse(meshpb.Reason_REASON_IDENTITY, "host %q has disk identity %v, not %v: its data directory is another one", got.name, got.id, want.id)
	}
	return nil
}

// checkMembership checks that the two hosts' places in a cluster suit the purpose.
func (m *Mesh) checkMembership(st *state, h *meshpb.Hello, purpose meshpb.Purpose) *meshpb.Refusal {
	from := recordOf(h.GetFrom())
	known := st.members[from.id]
	joining := purpose == meshpb.Purpose_PURPOSE_JOIN
	switch {
	case purpose == meshpb.Purpose_PURPOSE_FOUND:
		return m.checkFounder(st, h)
	case m.active.Err() != nil:
		return refuse(meshpb.Reason_REASON_NOT_YET, "host %q has stopped", m.cfg.Name)
	case joining && st.cluster == 0 && h.GetEstablished():
		return nil
	case !st.established:
		return refuse(meshpb.Reason_REASON_NOT_YET, "host %q has not founded or joined a cluster yet", m.cfg.Name)
	case h.GetCluster() != st.cluster && known.removed:
		return refuse(meshpb.Reason_REASON_REMOVED, "host %q (%v) was left behind when its cluster was recovered from another host; it can join again from an empty directory", from.name, from.id)
	case h.GetCluster() != st.cluster && (!joining || h.GetCluster() != 0):
		return refuse(meshpb.Reason_REASON_CLUSTER, "host %q belongs to cluster %016x, and host %q to cluster %016x: check their data directories and addresses",
			from.name, h.GetCluster(), m.cfg.Name, st.cluster)
	case known.removed:
		return refuse(meshpb.Reason_REASON_REMOVED, "host %q (%v) was expelled, or its name was taken over; it can join again from an empty directory", from.name, from.id)
	case known.id != 0 && known.name != from.name:
		return refuse(meshpb.Reason_REASON_NAME, "disk identity %v belongs to host %q, not %q", from.id, known.name, from.name)
	case from.copyOf(known):
		return refuse(meshpb.Reason_REASON_OLD_COPY, "%s", oldCopy(from.name, from.epoch, known.epoch))
	case from.id == m.id:
		return refuse(meshpb.Reason_REASON_IDENTITY, "two hosts have disk identity %v: one directory is a copy of the other", m.id)
	}
	return checkSupport(from, st.agreed)
}

// copyOf reports whether a host has forgotten a run in which it was seen.
func (r record) copyOf(seen record) bool {
	return r.epoch < seen.epoch || r.epoch == seen.epoch && r.boot != seen.boot
}

func oldCopy(name string, epoch, known uint64) string {
	return fmt.Sprintf("host %q is at epoch %d, but another run of it has been seen at epoch %d: its data directory is an old copy; move it aside and join from an empty one",
		name, epoch, known)
}

// checkFounder checks a host that wants to found a cluster with this one.
func (m *Mesh) checkFounder(st *state, h *meshpb.Hello) *meshpb.Refusal {
	from := recordOf(h.GetFrom())
	isFounder := slices.ContainsFunc(st.founders, func(f *meshpb.Founder) bool {
		return f.GetName() == from.name && shard.HostID(f.GetId()) == from.id
	})
	switch names := m.founderNames(st); {
	case len(names) == 0:
		return refuse(meshpb.Reason_REASON_NOT_YET, "host %q was told to join a cluster, not to found one", m.cfg.Name)
	case st.established && !isFounder:
		return refuse(meshpb.Reason_REASON_ALREADY_FOUNDED,
			"cluster %016x is already founded, and not with this data directory of host %q: start that host with an address to join instead of the founders",
			st.cluster, from.name)
	case !slices.Equal(names, h.GetFounderNames()):
		return refuse(meshpb.Reason_REASON_FOUNDERS_DIFFER, "the founder lists differ: give every founder the same one; host %q has %q, and host %q has %q",
			from.name, h.GetFounderNames(), m.cfg.Name, names)
	case st.cluster != 0 && (!isFounder || h.GetCluster() != 0 && h.GetCluster() != st.cluster):
		return refuse(meshpb.Reason_REASON_ALREADY_FOUNDED,
			"a founder's data directory changed while hosts %q and %q were founding: if any founder is ready, let the emptied host join instead; if none is, empty every founder's directory and start again",
			m.cfg.Name, from.name)
	}
	return nil
}

// A refusedError is a refusal, by either side.
type refusedError struct {
	// reason is set only if the peer refused, and is who it should be.
	reason meshpb.Reason
	by     record // who refused, if the peer did
	text   string
}

func (e *refusedError) Error() string { return e.text }
func (e *refusedError) Unwrap() error { return ErrRefused }

// refusedFor reports whether a peer that can be believed gave one of the reasons.
func refusedFor(err error, reasons ...meshpb.Reason) bool {
	refused, ok := errors.AsType[*refusedError](err)
	return ok && slices.Contains(reasons, refused.reason)
}

// refusing logs this host's refusal of a peer.
func (m *Mesh) refusing(conn transport.Conn, peer *meshpb.Hello, r *meshpb.Refusal) error {
	name, text := m.logRefusal("refused a peer", conn, peer, r)
	return &refusedError{text: fmt.Sprintf("refused host %q at %s: %s", name, conn.RemoteAddr(), text)}
}

// refusedBy logs a peer's refusal of this host.
func (m *Mesh) refusedBy(conn transport.Conn, peer *meshpb.Hello, r *meshpb.Refusal, believed bool) error {
	name, text := m.logRefusal("refused by a peer", conn, peer, r)
	err := &refusedError{by: recordOf(peer.GetFrom()), text: fmt.Sprintf("refused by host %q at %s: %s", name, conn.RemoteAddr(), text)}
	if believed || r.GetReason() == meshpb.Reason_REASON_VERSION {
		err.reason = r.GetReason()
	}
	return err
}

func (m *Mesh) logRefusal(msg string, conn transport.Conn, peer *meshpb.Hello, r *meshpb.Refusal) (name, text string) {
	name, text = plain(peer.GetFrom().GetName(), maxNameBytes), plain(r.GetText(), maxRefusalBytes)
	if peer.GetPurpose() == meshpb.Purpose_PURPOSE_PROBE && peer.GetFrom().GetBoot() == m.current().self().boot {
		return name, text // this host's search has led back to it, by another name for its address
	}
	m.log.warn(name+r.GetReason().String(), msg, "peer", name, "addr", conn.RemoteAddr(), "why", text)
	return name, text
}
