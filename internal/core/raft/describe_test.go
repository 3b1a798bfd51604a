package raft

import (
	"fmt"
	"slices"
	"strings"

	"github.com/rafthost/raft-host/shard"
)

var kindNames = []string{
	MsgPreVote: "prevote", MsgPreVoteReply: "prevote-reply", MsgVote: "vote", MsgVoteReply: "vote-reply",
	MsgAppend: "append", MsgAccept: "accept", MsgReject: "reject",
	MsgHeartbeat: "heartbeat", MsgHeartbeatReply: "heartbeat-reply", MsgSnapshot: "snapshot",
	MsgTimeoutNow: "timeout-now", MsgSleep: "sleep", MsgWake: "wake", MsgResign: "resign", MsgRemoved: "removed",
}

func describeMessage(m Message) string {
	s := fmt.Sprintf("%s>%s %s term=%d", nameOf(m.From.Host), nameOf(m.To.Host), kindNames[m.Kind], m.Term)
	switch m.Kind {
	case MsgPreVoteReply, MsgVoteReply:
		s += fmt.Sprintf(" granted=%t", m.Granted)
	case MsgAppend:
		s += fmt.Sprintf(" after=%d entries=%d", m.Prev.Index, len(m.Entries))
	case MsgAccept:
		s += fmt.Sprintf(" match=%d", m.Match)
	}
	return s
}

func namesOf(hosts []shard.HostID) (names string) {
	for _, h := range slices.Sorted(slices.Values(hosts)) {
		names += nameOf(h)
	}
	return names
}

// describeConfig writes ABC when stable, ABC+DE->CDE in catch-up and ABC&CDE
// when joint. Learners follow the plus sign.
func describeConfig(c *Config) string {
	if c == noConfig {
		return "none"
	}
	m := c.Membership(0)
	s := namesOf(m.Voters)
	if m.Phase == shard.Joint {
		s = namesOf(m.Outgoing) + "&" + s
	}
	if len(m.Learners) > 0 {
		s += "+" + namesOf(m.Learners)
	}
	if m.Phase == shard.CatchUp {
		s += "->" + namesOf(m.Target.Voters)
	}
	return s
}

func (h *testHost) role() string {
	switch n := h.node; {
	case h.down:
		return "down"
	case n == nil:
		return "absent"
	case n.Status().Leading:
		return "leader"
	case n.campaign == nil:
		return "follower"
	case n.campaign.pre:
		return "precandidate"
	}
	return "candidate"
}

// narrate writes what has changed to the transcript.
func (h *testHost) narrate() {
	n := h.node
	if h.told == nil {
		h.told = map[string]string{"sleep": "wakes"}
	}
	tell := func(topic, format string, args ...any) {
		if news := fmt.Sprintf(format, args...); h.told[topic] != news {
			h.told[topic] = news
			h.c.say("  %v %s", h, news)
		}
	}
	if h.role() == "follower" {
		tell("role", "follows %s in term %d", nameOf(n.Status().Leader), n.Status().Term)
	} else {
		tell("role", "is %s in term %d", h.role(), n.Status().Term)
	}
	if n.Status().Leading {
		tell("commit", "has committed %d", n.log.Commit())
	}
	if n.log.Config() != noConfig {
		tell("config", "obeys %s from %d", describeConfig(n.log.Config()), n.log.Config().Index)
	}
	if !n.Status().Asleep {
		tell("sleep", "wakes")
	} else if n.Status().Leader != 0 {
		tell("sleep", "sleeps")
	}
}

// facts returns what a script may expect of a host.
func (h *testHost) facts() map[string]string {
	facts := map[string]string{"role": h.role()}
	number := func(key string, v uint64) { facts[key] = fmt.Sprint(v) }
	total := 0
	for _, kind := range kindNames[1:] {
		number("sent."+kind, uint64(h.sent[kind]))
		total += h.sent[kind]
	}
	number("sent", uint64(total))
	number("installs", uint64(h.installs))
	for _, r := range h.reads {
		facts[r.name] = r.result
	}
	n := h.node
	if n == nil {
		return facts
	}
	var s shard.Status
	n.Describe(&s)
	number("replica", uint64(n.Status().Self.Replica))
	number("term", s.Term)
	number("base", n.log.Evicted())
	number("minMatch", n.MinMatch())
	number("last", s.Last)
	number("commit", s.Commit)
	facts["leader"], facts["misplaced"] = nameOf(s.Leader), nameOf(n.BetterLeader())
	facts["config"], facts["asleep"] = describeConfig(n.log.Config()), fmt.Sprint(s.Asleep)
	facts["snapshot"] = describeConfig(n.log.MetaAt(n.log.Evicted()).Config)
	facts["value"] = h.c.valueAt(n.log.Appliable())
	facts["old"] = fmt.Sprintf("%d/%d", s.OldSide.Reachable, s.OldSide.Voters)
	facts["new"] = fmt.Sprintf("%d/%d", s.NewSide.Reachable, s.NewSide.Voters)
	for _, p := range s.Members {
		number("lag."+nameOf(p.Host), p.Lag)
		number("copied."+nameOf(p.Host), uint64(p.CopiedBytes))
	}
	var configs []string
	for _, e := range n.log.Entries(n.log.Evicted(), n.log.Last()) {
		number(fmt.Sprint("term@", e.Index), e.Term)
		if e.Kind == EntryConfig {
			configs = append(configs, fmt.Sprint(e.Index))
		}
	}
	facts["configs"] = strings.Join(configs, ",")
	return facts
}
