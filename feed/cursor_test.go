package feed

import (
	"errors"
	"reflect"
	"strings"
	"testing"
	"time"

	"github.com/rafthost/raft-host/internal/base/feedfmt"
	"github.com/rafthost/raft-host/shard"
)

func TestEveryDamagedCursorIsRefused(t *testing.T) {
	c := Cursor{Cluster: 7, Scope: 9, Places: []Place{{1, Position{4, 5}}, {1 << 40, Position{1 << 50, 6}}}, Note: []byte("note")}
	text := c.String()
	if back, err := ParseCursor(text); err != nil || !reflect.DeepEqual(back, c) {
		t.Fatalf("got %+v, %v", back, err)
	}
	for i := 1; i < len(text)-1; i++ {
		for _, damaged := range []string{text[:i], text[i:], text[:i] + string(text[i]^1) + text[i+1:]} {
			if _, err := ParseCursor(damaged); !errors.Is(err, ErrBadCursor) {
				t.Fatalf("%q gives %v", damaged, err)
			}
		}
	}
}

func TestPrefix(t *testing.T) {
	for prefix, end := range map[string]string{"": "", "a": "b", "a\xff": "b", "\xff\xff": ""} {
		if got := Prefix(prefix); got != (Range{prefix, end}) {
			t.Errorf("the range of %q is %q", prefix, got)
		}
	}
}

// A cursor can be made up, so a position may lead anywhere into the history, with a check that fits.
func TestAnyPositionGetsAnAnswer(t *testing.T) {
	var h History
	if ok, _ := h.ApplyFeed(feedfmt.EncodeRecordCommand(300), shard.Stamp{Number: 1}); !ok {
		t.Fatal("the command was not taken")
	}
	for i := range 60 {
		h.Emit(shard.Stamp{Number: uint64(2 + i/2), Time: time.Unix(1, 0)}, "k", []byte{byte(i), 0xff, 2, 0})
	}
	oldest, head := h.log.Bounds()
	for offset := uint64(1); offset < head+10; offset++ {
		after, inside := feedfmt.Position{Offset: offset}, offset >= oldest+feedfmt.CheckBytes && offset <= head
		if inside {
			after.Check = feedfmt.CheckAt(h.data[offset-oldest-feedfmt.CheckBytes:])
		}
		answer, err := h.QueryFeed(feedfmt.Query{After: after, Bytes: 40}.Encode())
		page, malformed := feedfmt.DecodePage(answer)
		if err != nil || malformed != nil || !inside && !page.Lost || page.End.Offset > max(head, offset) {
			t.Fatalf("offset %d gives %+v, %v, %v", offset, page, err, malformed)
		}
	}
}

// Callers store cursors. The text was put together from the description in docs/formats.md.
func TestACursorKeepsItsText(t *testing.T) {
	c := (&Options{Space: "prices", Keys: Prefix("a")}).NewCursor(7)
	c.Set(Place{3, Position{4, 5}})
	if got, want := c.String(), "AQcAAAAAAAAAG3wIxQEDBAUAAAC6yQ0q"; got != want {
		t.Errorf("got %s, want %s", got, want)
	}
}

func TestAHistoryOfALaterFormatIsRefusedByName(t *testing.T) {
	var h History
	data, _ := h.MarshalBinary()
	if err := h.UnmarshalBinary(data); err != nil {
		t.Fatal(err)
	}
	data[1]++ // it follows the generation
	if err := h.UnmarshalBinary(data); err == nil || !strings.Contains(err.Error(), "format 2") {
		t.Errorf("got %v", err)
	}
}
