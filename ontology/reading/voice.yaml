# Who a sentence is about, and which of its words do not count. terms.yaml explains the notation.

first-person:
  - we|our|ours
  - (?:the|this) proposed

own:
  - we(?! (?:need|must|should|all|know|live|rely)\b)|our(?! (?:daily|everyday|society|lives|life|world)\b)|ours|i (?:propose|present|show)
  - (?:the|this) proposed
  - (?:this|the present) (?:paper|work|study|article|contribution|manuscript|letter|thesis|research|survey|report)
  - ^here
  - (?:an?|two|three) (?:new|novel) ... (?:is|are) (?:proposed|presented|introduced)

prior:
  - (?:<earlier>|recent|current|other|most|many|some|several|majority of) .. <work>
  - ^(?:\w+, )?(?:<earlier>|recent|current|most) ... <work>
  - (?:has|have) been (?:\w+ )?(?:shown|proposed|studied|demonstrated|found|explored|developed)
  - (?:was|were) (?:\w+ )?(?:shown|proposed|introduced)
  - (?:is|are) (?:well )?known to|researchers|previously|in the past
  - ^(?:a |the )?baselines?

# A sentence that starts like this has the same subject as the one before.
continuation:
  - ^(?:\w+, )?(?:they|their|these|such|those|it|its)

# Within a sentence about the authors' work, a clause that starts like this is about other work.
prior-clause:
  - (?:while|whereas|although|though|but|as|since) .. (?:<earlier>|recent|current|other|most|others)

# Everything from here to the next "we" or "our" is what the authors set themselves against.
contrast:
  - unlike|in con(?:s)?trast|contrary to|different(?:ly)? from|as opposed to|opposed to|instead of
  - rather than|compared|although|though|while|whereas|despite|beyond

comparison:
  - (?:unlike|in con(?:s)?trast (?:to|with)|contrary to|different from|as opposed to|instead of|rather than)<clause>
  - (?:compar(?:ed?|es|ing|able|ably|ison)|competitive|on (?:a )?par|superior(?:ity)?) ... (?:to|with|against|over)<rivals>
  - (?:outperform\w*|surpass\w*|beats?|outstrips?|exceed\w*|than)<rivals>
  - (?:<earlier>) .. <work> (?:that|which)<clause>
  - ^(?:while|whereas|although|though) (?:<earlier>|recent|current|other|most|many)[^,;]{0,200}
  # The outlook that closes many abstracts is no claim either.
  - (?:future|insights? (?:into|that|for)|we hope|hopefully|implications (?:of|for)|urgency of|calls? for|highlight\w* the (?:need|importance))[^;]{0,200}

negation:
  - '(?:not|no(?! box| reference)|never|neither|nor|without|cannot|free of|lacks?|lacking|absence of|(?:remov|eliminat|avoid|obviat)\w+ the (?:need|requirement))<clause>(?:(?:, [^,;:.() ]+(?: [^,;:.() ]+)?){1,3},? (?:or|nor) <clause>)?'
  - 'non (?:universal|physical|transferable|sparse|gradient)(?: based)?'
  - (?:gradient|derivative|hessian|surrogate|patch|query) free

not-negation:
  - not (?:only|just|merely|limited to)|no (?:more|less|longer)|whether or not|with (?:or|and) without

# In a body, sentences that say "we" and yet are not about the attack being presented.
aside:
  - baselines?|competitors?|competing|we (?:\w+ )?compare|for (?:a |fair |a fair )?comparison
  - during training|(?:we|to) train (?:the|our|two|a) (?:\w+ )?(?:<model>)
  - future|we (?:plan|hope|leave|refer|review|recall)|could|would|might

headings:
  abstract: [abstract$]
  body: [introduction]
  foreign:
    - (?:related|prior|previous|existing|other) (?:\w+ )?(?:works?|research|literature|art|methods|attacks|approaches)
    - background(?:$|(?= and | on | of |:))|preliminar(?:y|ies)|literature|state of the art|future work$
    - baselines?|compared|comparisons?|competitors|competing
    - references?$|bibliography|acknowledge?ments?
  # Often filed under the background, but about the authors' own setting.
  own: ['(?:threat|attack) model|problem (?:formulation|statement)']
  last: ['references?$|bibliography']
  standard:
    - abstract|introduction|background|preliminaries|(?:related|prior|previous) works?
    - background and related works?|literature review|threat model|attack model
    - (?:our |proposed )?(?:methods?|methodology|approach|attack)|problem (?:formulation|statement)
    - experiments?|experimental (?:setup|results)|evaluation|results|discussion|conclusions?
    - baselines?|baseline (?:methods|attacks)|(?:compared|competing) (?:methods|attacks)|competitors
    - references|bibliography|acknowledge?ments?
