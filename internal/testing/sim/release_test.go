package sim

import (
	"strings"
	"testing"

	"google.golang.org/protobuf/encoding/protowire"
)

// Every seed shows that the description accepts what is sent and stored at level 1.
func TestTheFirstReleaseRefusesWhatItDoesNotKnow(t *testing.T) {
	varint := func(num protowire.Number, v uint64) string {
		return string(protowire.AppendVarint(protowire.AppendTag(nil, num, protowire.VarintType), v))
	}
	in := func(num protowire.Number, body string) string {
		return string(protowire.AppendString(protowire.AppendTag(nil, num, protowire.BytesType), body))
	}
	frame, batch := releasedFrame.check, releasedBatch.check
	for _, c := range []struct {
		check      func([]byte) error
		data, want string
	}{
		{frame, in(8, ""), "frame has field 8"},
		{frame, in(4, varint(5, 1)), "beat has field 5"},
		{frame, in(5, varint(2, 16)), "message has 16 in field 2"},
		{frame, in(5, in(5, "")), "message has field 5, of wire type 2"},
		{frame, in(5, in(12, varint(2, 5))), "entry has 5 in field 2"},
		{frame, in(5, in(12, varint(2, 2)+in(3, "\x01\x20\x01\x00"))), "a command has the flags 0b100000"},
		{frame, in(5, in(12, in(3, "x"))), "its kind has no data"},
		{frame, in(5, in(15, in(1, varint(5, 1)))), "charter has field 5"},
		{frame, in(5, in(15, in(5, in(1, "\x03\x00\x00\x07")))), "a table of results has another layout"},
		{frame, in(6, varint(3, 14)), "request has 14 in field 3"},
		{frame, in(6, in(10, varint(5, 1))+varint(3, 7)), "change has field 5"},
		{frame, in(7, varint(3, 18)), "reply has 18 in field 3"},
		{releasedStatus.check, in(18, "Apply"), "status has field 18"},
		{releasedStatus.check, in(11, varint(8, 1)), "progress has field 8"},
		{batch, in(1, varint(3, 4)), "record has 4 in field 3"},
		{batch, in(1, in(9, varint(2, 1)+in(4, varint(6, 2)))), "configuration has 2 in field 6"},
		{checkReleasedMark, "\x02", "version 2"},
		{checkReleasedHeader, "RAFTHSEG\x02\x00\x00\x00", "begins with"},
	} {
		if err := c.check([]byte(c.data)); err == nil || !strings.Contains(err.Error(), c.want) {
			t.Errorf("%q gave %v, want %q", c.data, err, c.want)
		}
	}
}
