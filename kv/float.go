package kv

import (
	"math/big"
	"regexp"
	"strconv"
	"strings"

	"github.com/rafthost/raft-host/kv/ops"
)

// Redis adds in C's long double, which is why its 0.1 and 0.2 make 0.3. These are
// the dimensions of that type on x86. The arithmetic is done in software, so that
// replicas on different processors get the same digits.
const (
	floatBits = 64
	// The magnitude of a float lies between these powers of two, or is zero.
	minFloatExponent, maxFloatExponent = -16446, 16384
	floatDecimals                      = 17
	maxFloatBytes                      = 5119
	// maxWrittenExponent is out of range whatever digits come before it.
	maxWrittenExponent = 40_000
)

// floatSyntax matches what strtold takes for a finite number, in lower case. It
// captures the digits and the exponent of the decimal form, then of the hexadecimal.
var floatSyntax = regexp.MustCompile(`^[+-]?(?:(\d+\.?\d*|\.\d+)(?:e([+-]?\d+))?|0x([\da-f]+\.?[\da-f]*|\.[\da-f]+)(?:p([+-]?\d+))?)$`)

// incrementFloat returns the sum as text.
func (x *execution) incrementFloat(c *txnRecord, by []byte) ([]byte, ops.Refusal) {
	sum := new(big.Float).SetPrec(floatBits)
	if c.version != 0 {
		sum = x.parseFloat(c.value)
	}
	increment := x.parseFloat(by)
	if sum == nil || increment == nil {
		return nil, ops.ErrNotNumber
	}
	if sum.IsInf() || increment.IsInf() {
		return nil, ops.ErrNotFinite
	}
	switch exponent := sum.Add(sum, increment).MantExp(nil); {
	case exponent > maxFloatExponent:
		return nil, ops.ErrNotFinite
	case exponent < -floatBits: // it has no digit to show, and finding that out is slow
		return []byte("0"), 0
	}
	text := strings.TrimSuffix(strings.TrimRight(sum.Text('f', floatDecimals), "0"), ".")
	if text == "-0" {
		text = "0"
	}
	return []byte(text), 0
}

// parseFloat returns the nearest float, or nil unless the text is a number in range.
func (x *execution) parseFloat(value []byte) *big.Float {
	if len(value) > maxFloatBytes {
		return nil
	}
	text, f := string(value), new(big.Float).SetPrec(floatBits)
	if strings.ContainsFunc(text, func(r rune) bool { return r > '~' }) {
		return nil // what is a letter's lower case may differ between releases of Unicode
	}
	switch text = strings.ToLower(text); text {
	case "inf", "+inf", "-inf", "infinity", "+infinity", "-infinity":
		return f.SetInf(text[0] == '-')
	}
	parts := floatSyntax.FindStringSubmatch(text)
	if parts == nil {
		return nil
	}
	if strings.Trim(parts[1]+parts[3], "0.") == "" {
		return f
	}
	exponent, _ := strconv.Atoi(parts[2] + parts[4]) // zero if there is none, and extreme if it does not fit
	if exponent < -maxWrittenExponent || exponent > maxWrittenExponent {
		return nil
	}
	// A short text can stand for a long number, which counts towards the transaction's limit.
	x.touched += 16 * (len(text) + max(exponent, -exponent))
	exact, ok := new(big.Rat).SetString(text)
	if !ok {
		return nil
	}
	if power := f.SetRat(exact).MantExp(nil); power <= minFloatExponent || power > maxFloatExponent {
		return nil
	}
	return f
}
