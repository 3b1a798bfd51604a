package explain

import (
	"fmt"
	"strings"
	"time"

	"github.com/rafthost/raft-host/internal/base/units"
)

func (t *tally) finding() Finding {
	b := t.blame
	f := Finding{Stage: b.stage, Host: b.host.name(), Shard: b.culprit, Requests: t.requests, Worst: t.worst.Duration(), Last: time.Unix(0, t.span.End)}
	switch victim := t.victim(b.culprit); {
	case b.cause == Flood && victim == 0:
		b.cause, b.byBytes = HotShard, true // it holds up none but itself
	case b.cause == Flood:
		f.Shard, f.Neighbour = victim, b.culprit
	case b.culprit == 0:
		f.Shard = victim
	}
	f.Cause = string(b.cause)
	f.Text, f.Advice = b.words()
	if t.requests == 0 {
		f.Text += " It had no request in hand, but its clients will have waited."
		return f
	}
	where := units.Count(int64(len(t.shards)), "shard")
	if len(t.shards) == 1 {
		where = fmt.Sprint("shard ", t.victim(0))
	}
	f.Text += fmt.Sprintf(" That delayed %s to %s, and the slowest took %s.", units.Count(t.requests, "request"), where, units.Duration(f.Worst))
	if t.waiting > 0 {
		f.Text += fmt.Sprintf(" Still waiting: %s.", units.Number(t.waiting))
	}
	f.Trace = t.worst.traceID().String()
	return f
}

// words says what was wrong, and what to do.
func (b *blame) words() (text, advice string) {
	host, took, share := b.host.name(), units.Duration(b.evidence.Duration()), fmt.Sprintf("%.0f%%", 100*b.share)
	switch b.cause {
	case Disk:
		if text = fmt.Sprintf("The disk of host %s is slow: a sync of its log took %s", host, took); b.bytes > 0 {
			text += " for " + units.Bytes(b.bytes)
		}
		return text + ".", fmt.Sprintf("Check that disk and what else uses it. If it stays slow, drain host %s.", host)
	case Link:
		advice = fmt.Sprintf("Check the network of host %s. If it stays so, have other hosts lead its shards.", host)
		if b.lossy {
			return fmt.Sprintf("The link of host %s is lossy or congested: some round trips between it and host %s took %s.", host, b.peer.name(), took), advice
		}
		return fmt.Sprintf("The link of host %s is slow: a round trip between it and host %s takes %s.", host, b.peer.name(), took), advice
	case Flood:
		return fmt.Sprintf("Shard %d, on host %s, floods the log that its neighbours share: it wrote %s of the bytes%s.", b.culprit, host, share, b.byteRate()),
			fmt.Sprintf("Slow down the writers of shard %d, or move it to hosts of its own.", b.culprit)
	case HotShard:
		if text = fmt.Sprintf("%s of the requests, %s a second", share, units.Number(int64(b.rate))); b.byBytes {
			text = share + " of the bytes" + b.byteRate()
		}
		return fmt.Sprintf("Shard %d, on host %s, is hot: it had %s.", b.culprit, host, text),
			fmt.Sprintf("Split shard %d, or spread its load over more keys.", b.culprit)
	case StateMachine:
		if strings.HasSuffix(b.method, "Query") {
			return fmt.Sprintf("A query of shard %d is slow on host %s: its state machine was busy for %s, the longest in %s.", b.culprit, host, took, b.method),
				"Make the query cheaper, or answer it from a view, beside the writes."
		}
		return fmt.Sprintf("The state machine of shard %d is slow on host %s: it was busy for %s, the longest in %s.", b.culprit, host, took, b.method),
			fmt.Sprintf("Profile %s on host %s. If it waits for its storage, look at the store's stalls and its disk.", b.method, host)
	case Election:
		return b.electionWords()
	case Copy:
		return fmt.Sprintf("A copy of shard %d to host %s was in the way on host %s, for %s.", b.culprit, b.peer.name(), host, took),
			"It ends with the move or the catch-up. To spare the requests, move fewer shards at once or lower the rate of snapshots."
	case Pause:
		if b.busy {
			return fmt.Sprintf("The process of host %s is starved of processor time by its own work: what was due to run waited %s.", host, took),
				fmt.Sprintf("Give host %s more cores, or add hosts.", host)
		}
		return fmt.Sprintf("The process of host %s was paused, or starved of processor time, for %s.", host, took),
			fmt.Sprintf("Look for a processor limit, swapping, another busy program or a stopped machine under host %s.", host)
	case Lock:
		return fmt.Sprintf("Requests waited for a lock in shard %d.", b.culprit),
			"Keep transactions short, and spread those that contend over more keys."
	}
	if b.host.Records == nil || b.host.Records.Slow == 0 {
		return fmt.Sprintf("Requests waited for host %s in the stage %s, and it gave no records that could say why.", host, b.stage),
			fmt.Sprintf("Look at the log and the metrics of host %s.", host)
	}
	return fmt.Sprintf("Requests waited for host %s in the stage %s, and no record says why.", host, b.stage),
		"Open the trace, and check whether the machines are short of processor time."
}

func (b *blame) byteRate() string {
	if b.rate == 0 {
		return ""
	}
	return fmt.Sprintf(", %s a second", units.Bytes(int64(b.rate)))
}

func (b *blame) electionWords() (text, advice string) {
	host, took := b.host.name(), units.Duration(b.evidence.Duration())
	if !b.silent {
		return fmt.Sprintf("An election made host %s the leader, though no host was down.", host),
			"That is usual when a shard is new or its leader hands over. If it goes on, raise the election timeout."
	}
	advice = fmt.Sprintf("Find out why host %s stopped or was cut off. A host that is stopped in order hands its leaders over first.", host)
	if b.stage != "route" || b.unanswered {
		return fmt.Sprintf("Host %s fell silent for %s, and requests waited for an election or a quorum.", host, took), advice
	}
	return fmt.Sprintf("Host %s fell silent for %s, and its shards needed an election.", host, took), advice
}
