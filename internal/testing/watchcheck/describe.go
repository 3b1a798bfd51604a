package watchcheck

import (
	"fmt"
	"strings"

	"github.com/rafthost/raft-host/kv/ops"
)

// An error shows so many of a key's events, and of its writes.
const shownEvents, shownWrites = 10, 40

func (w Write) String() string {
	text := describeKind(w.Op.Kind)
	if w.Op.Kind == ops.Increment {
		text += fmt.Sprint(" by ", w.Op.N)
	} else if len(w.Op.Value) > 0 {
		text += fmt.Sprintf(" of %.60q", w.Op.Value)
	}
	if w.Version != 0 {
		text += fmt.Sprint(" at version ", w.Version)
	}
	return text
}

var kindNames = map[ops.Kind]string{
	0: "none", ops.Put: "put", ops.Append: "append", ops.Increment: "increment", ops.Expire: "expire", ops.Delete: "delete",
}

func describeKind(kind ops.Kind) string {
	if name, ok := kindNames[kind]; ok {
		return name
	}
	return fmt.Sprintf("operation %d", kind)
}

// describe lists the key's last events, and the writes that are not of an event before those.
func (k *keyCheck) describe() string {
	var b strings.Builder
	events := k.events[max(len(k.events)-shownEvents, 0):]
	fmt.Fprintf(&b, "\nthe last %d of the key's %d events so far:", len(events), len(k.events))
	for _, e := range events {
		fmt.Fprintf(&b, "\n  %v at version %d, value %.60q, operation %s, offset %d", e.Type, e.Version, e.Value, describeKind(e.Op), e.Position.Offset)
	}
	// The writes with no version come first, since there are few, and any event may be theirs.
	var lines []string
	for _, versioned := range []bool{false, true} {
		for i, w := range k.pairs.writes {
			event := k.pairs.eventOf[i]
			if (w.Version != 0) != versioned || w.Required && event != none && event < len(k.pairs.fits)-shownEvents {
				continue
			}
			line := "\n  " + w.String()
			if !w.Required {
				line += ", which need not have an event"
			}
			if event != none {
				line += ", paired with an event"
			}
			lines = append(lines, line)
		}
	}
	shown := lines[:min(len(lines), shownWrites)]
	fmt.Fprintf(&b, "\n%d of its %d writes:%s", len(shown), len(k.pairs.writes), strings.Join(shown, ""))
	return b.String()
}
