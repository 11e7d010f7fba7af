# dimension -> option -> cues. One satisfied cue gives the option. terms.yaml explains the phrases.
#
#   says             phrases in what a sentence affirms about the authors' own work
#   denies           phrases in what it negates ("without any training data")
#   unless           phrases that disqualify the sentence
#   if-anywhere      phrases of which the abstract must affirm one, in any sentence
#   unless-anywhere  phrases of which it must affirm none
#   sentences        how many sentences of the abstract must match (1)
#   decisive         one sentence is enough even in a long body, which otherwise needs two
#   abstract-only    too loose to be trusted in a body
#   follows-from     options found higher up in this file that imply this one
#   unless-found     options found higher up that rule this cue out

specificity:
  untargeted:
    - says: ['untargeted|dodging|indiscriminate attacks?|any (?:incorrect|wrong) (?:class|label)']
      unless: ['untargeted (?:class(?:es)?|regions?|areas?|pixels?|objects?)']
  static-target:
    - says:
        - targeted[,)]? (?:\w+,? ){0,3}(?:<attack>|fashion|class(?:es)?|labels?|effects?|optimi[sz]ation|<adversarial-example>|<setting>|captions?|transfer\w*|misclassification|perturbations?|success|fooling)
        - targeted (?:and|or|as well as) untargeted|untargeted (?:and|or|as well as) targeted
        - impersonat\w+|target identit\w+|target(?:ing)? (?:an? )?specific class(?:es)?|(?:and|in|for) target attacks?
        - target success rates?|targeted (?:errors?|phrases?|responses?|mis\w+|outputs?)
      unless: ['(?:the|a) targeted (?:<model>|<object>|regions?|areas?)']
    - says:
        - (?<!according )(?:as|to|into|towards?|predict|output|yield|given) .. (?:target(?:ed)?|desired|chosen|specified|predefined) (?:class(?:es)?|labels?|categor(?:y|ies)|segmentation|outputs?|identity|captions?)
        - (?:label|class|outputs?) of (?:the |an |our )?(?:attacker's |adversary's )?(?:choice|choosing)
        - (?:attacker|adversary) (?:chosen|specified|desired|defined|selected)|victim target
        - (?:specif(?:y|ies|ying)|choos\w+|select\w*) .. target (?:class|label)
        - (?:induc|forc|caus|produc|towards?)\w* .. (?:desired|specified|predefined|specific|chosen) (?:\w+ )?(?:targets?|behaviou?rs?|outputs?|predictions?)
  dynamic-target:
    - says:
        - (?:hid(?:e|es|ing)|conceal\w*|cloak\w*|eras(?:e|es|ing)|remov(?:e|es|ing)|suppress\w*) (?:(?!of |from |the need)\S+ ){0,4}(?:<object>|(?:target|chosen) class(?:es)?)
        - disappear\w*|vanishing attacks?|(?:object|target) vanishing|(?:hiding|cloaking|object removal|invisibility) (?:attacks?|cloaks?)
        - <object> .. (?:invisible to|undetect\w+ (?:by|to)|(?:missed|ignored) (?:\w+ )?by) .. <model>
        - evad\w+ .. (?:person|pedestrian|human|vehicle) detect\w+
        - (?:for|targeted for) removal|avoid\w* being detected by .. (?:object|person) detect\w+
        - evad\w+ detection by|(?:<object>) evasion attacks?|object (?:removal|hiding)
        - hid(?:e|ing),? (?:or |and )?creat\w+|pixels of a (?:chosen|target) class
        - (?:fail\w*|unable) to (?:detect|see|locate|notice)|(?:miss(?:ed)?|false negative) detections?|<object> to hide
        - (?:removed|fail\w* (?:in|to) recogni[sz]\w+) objects|avoid detection
        - (?:attacks? (?:on|against)|fool\w*|deceiv\w+) .. (?:person|pedestrian|human) detectors?
    - denies: ['not (?:be |being )?(?:detected|recogni[sz]ed|seen) by .. (?:object|person|pedestrian) detect\w+']
  confusing-target:
    - says:
        - (?:mov(?:e|es|ing)|shift(?:s|ing)?|shrink(?:s|ing)?|enlarg\w+|resiz(?:e|es|ing)|displac\w+) (?:and \w+ )?(?:(?!of |from |to |and )\S+ ){0,3}(?:objects?|(?:bounding|predicted) box(?:es)?|pedestrians?|obstacles?)
        - (?:distort|alter|chang|modif|manipulat)\w+ (?:the )?(?:estimated|perceived|predicted) (?:distances?|depth|locations?|positions?|size)
        - (?:farther|further|closer) away|(?:tracker|tracking) hijacking|(?:shrink\w*|drift\w*|shifting) (?:attacks?|loss)
        - (?:objects?|vehicles?|cars?|obstacles?) (?:appear|seem|look)s? (?:to be )?(?:farther|further|closer|smaller|larger)
      unless: ['moving (?:objects?|pedestrians?|obstacles?)']

scope:
  individual:
    - says:
        - (?:image|input|instance|sample) (?:specific|dependent|wise) (?:\w+ )?(?:<perturbation>|<attack>)
        - per (?:image|instance|sample) (?:<perturbation>|<attack>)
        - <perturbation> ... (?:for|to|of) (?:a given|each|every|an individual|an input|an original) (?:\w+ )?(?:image|input)
      unless: [universal\w*|agnostic|any input dependent]
    - says:
        - (?:image|input|instance|sample) (?:specific|dependent|wise) (?:and|or|as well as) (?:universal|\w+ agnostic)
        - (?:universal|\w+ agnostic) (?:and|or|as well as) (?:image|input|instance|sample) (?:specific|dependent|wise)
  contextual:
    - says:
        - (?:different|various|varying|multiple|diverse|range of|distribution of|across|any|arbitrary|wide) (?:\w+,? ){0,3}(?:view ?points?|views|angles|poses|(?:lighting|weather|shooting|viewing|physical|environmental) conditions)
        - multiple perspectives at once|multi (?:angle|camera)|multi view(?! (?:object )?(?:detection|diffusion))|expectation over transform\w*|eot|transform robust\w*|(?:distance and angle|viewpoint|view angle) changes
        - (?:robust(?:ness)?|invariant|resilien\w+) (?:to|against|under) (?:\S+ ){0,4}(?:view ?points?|angles?|distances?|lighting|(?:physical|real world|environmental) (?:transformations?|distortions?|changes|variations?))
        - viewing angles?|camera (?:perspectives?|angles?|view ?points?)|across (?:cameras|camera views)
        - class (?:wise|specific) universal|(?:label|object|scene|class) (?:universal|specific (?:perturbation|patch))|source class
  universal:
    - says:
        - universal(?:,|\))? (?:\S+ ){0,3}(?:<perturbation>|<attack>|patch(?:es)?|adversar\w+|patterns?|textures?|camouflages?|triggers?|filters?)
        - uaps?|(?:image|input|instance|sample|video|scene) (?:agnostic|independent)
        - (?:a single|one|the same) (?:\w+ )?(?:perturbation|noise pattern|patch) ... (?:all|any|most|every) (?:\w+ )?(?:images?|inputs?)
        - (?:patch(?:es)?|perturbations?|attacks?) (?:is|are) universal
        - universal, i\.e|non (?:image|input) specific
      unless: [label universal]

imperceptibility:
  lp:
    - says:
        - l[012p]|linf|(?:infinity|euclidean|max|minimum|minimal) norm|norm (?:bounded|constrained)
        - sparse (?:\w+ ){0,3}(?:<attack>|perturbations?)|number of (?:perturbed|modified|changed) pixels
        - (?:limited|small number of|few) pixels?|norm of the perturbation
      unless: ['large l(?:[012p]|inf)|beyond .. lp|l[12] (?:loss|regulari\w+|normali\w+)']
  attention:
    - says:
        - unrestricted|natural looking|naturalistic|naturalness|(?:photo ?realistic|realistic adversarial) (?:\w+ ){0,2}(?:examples|samples|faces|images)|realistic looking|natural (?:appearance|styles?|perturbations?)
        - perceptual(?:ly)? (?:\w+ )?(?:similarity|quality|distance|metrics?|loss|realistic|similar|aware|constraints?|bound\w*)
        - ssim|lpips|wasserstein (?:distance|ball|threat|adversarial|attacks?)|structural similarity|just noticeable|human visual system
        - semantic(?:ally)? (?:meaningful )?(?:adversarial|attacks?|perturbations?|manipulat\w+|attributes?)|style transfer (?:attacks?|based)|colori[sz]ation
        - colou?r (?:transformations?|filters?|shifts?|distributions?|distance|perturbations?)|image colou?rs
        - spatial(?:ly)? transform\w+ (?:based )?(?:<adversarial-example>|<attack>|perturbations?)|(?:adversarial|optimi[sz]\w+ (?:an?|the)) flow fields?|(?:small|adversarial|image) deformations?
        - rotations? and translations?|translations? and rotations?|hue and saturation
        - (?:visual|photo) ?realism|visually (?:plausible|natural|realistic)|inconspicuous(?:ness)?
        - (?:look|appear)\w* (?:more )?natural|more natural|perceptually shap\w+|(?:human|perceptual) colou?r perception
        - (?:high|better|good|improv\w+|maintain\w*|preserv\w+) (?:the )?visual (?:quality|naturalness|fidelity)
        - adversarial (?:exposure|blur|rain|haze|weather|shadows?|makeup|morphing|vignetting|relighting)
      unless: ['translation (?:predictions?|errors?|estimat\w+)']
  output:
    - says:
        - (?:plausible|realistic|natural looking|inconspicuous) (?:\w+ )?(?:predictions?|segmentations?|segmentation (?:maps?|masks?)|model outputs?)
        - (?:output|measure|label space) imperceptib\w+|subtl[ey] modif\w+ (?:the )?(?:model )?(?:predictions|outputs?)
  detector:
    - says:
        - (?:evad\w+|bypass\w*|circumvent\w*|pass|escap\w+|defeat\w*|avoid\w*|fool\w*) ... (?:(?:adversarial(?:\s\w+)?|attack|anomaly|ae|statistical|ood|out of distribution) detect(?:ors?|ion)|detection (?:based )?(?:<defence>|mechanisms?)|consistency checks?)
        - (?:undetectable|undetected) by .. (?:<defence>|(?:attack|anomaly|adversarial) detect\w+)
        - stateful <defence>|detectors designed for defend\w+

model-knowledge:
  white-box:
    - says:
        - white box|white (?:and|or) (?:black|gr[ae]y) box
      unless: ['white box (?:surrogate|substitute|source|(?:\w+ )?models?)|<surrogate>|(?:dependence|reliance) on .. white box']
    - says: ['gradients? of the (?:target|victim|attacked) <model>']
      unless: ['estimat\w+|approximat\w+']
      unless-anywhere: [black box|quer(?:y|ies)]
    - says: ['(?:full|complete) (?:access to|knowledge of) .. (?:<model>|weights|parameters)']
      decisive: true
  output-transparent:
    - says:
        - (?<!saliency )score (?:based(?! on)|and (?:hard label|decision))|soft label
        - (?:only|access to|observ\w+|requir\w+|quer\w+|return\w*) ... (?:(?:confidence|prediction|output|probability|class) (?:scores?|probabilit\w+)|logits)
      unless: [white box|diffusion]
  query-limited:
    - says:
        - quer(?:y|ies) (?:efficien\w+|limited|budgets?|complexit\w+|costs?|counts?|numbers?|reduction)
        - (?:fewer|less|few|limited|small number of|low number of|handful of) (?:\w+ )?quer(?:y|ies)
        - <reduce> ... queries|number of (?:\w+ )?queries|(?:within|only) (?:\w+ )?[\d,]+ queries
  label-only:
    - says:
        - decision (?:based|only)|hard labels?|label only|boundary attack(?! methods)|top 1 (?:predicted )?labels?
        - (?:only|solely) ... (?:final|predicted|output|class) (?:\w+ )?(?:decisions?|labels?)
  full-black-box:
    - says: ['no box|zero query']
      denies: ['query free|(?:without|no) (?:any )?(?:querying|queries)']
      unless-found: [model-knowledge/query-limited]
    - says:
        - transfer(?:ability)? based|transfer (?:attacks?|success)|(?:adversarial|black box|targeted|cross \w+) transferability
        - <improve> (?:\S+ ){0,4}transferability|(?:better|higher|strong(?:er)?|superior|high|good|great) (?:attack )?transferability|transferability of (?:the )?adversarial
        - transferable,? (?:\S+ ){0,3}(?:<attack>|<adversarial-example>|perturbations?|examples?|performance|samples)
        - <surrogate>
        - more transferable|transfer\w* (?:well )?to .. (?:unseen|unknown|black box) <model>|transferability of the (?:generated|crafted)
        - attack transferability|transferability (?:across|among|between) .. <model>
      unless: ['also .. transfer\w+|transferability analysis|ablation']
      unless-found: &queries
        - model-knowledge/output-transparent
        - model-knowledge/query-limited
        - model-knowledge/label-only
      unless-anywhere: [query based]
    - says: ['transfer(?:ability|able|s|red)?']
      sentences: 2
      abstract-only: true
      unless: ['(?:style|texture|colou?r) transfer|transfer learning']
      unless-found: *queries
      unless-anywhere: [physical\w*|white box]

data-knowledge:
  training-data:
    - says: ['(?:has|have|with|given|assum\w+) (?:full )?access to .. training (?:data|set|dataset)']
      decisive: true
  surrogate-data:
    - says:
        - (?:surrogate|substitute|proxy) (?:data|datasets?|images)|no box
      denies: ['(?:access to|knowledge of) ... training (?:data|set|dataset)']
      unless-anywhere: [data free]

input-constraint:
  digital:
    - says:
        - digital(?:ly)? (?:\w+ )?(?:and|or|as well as) (?:in )?(?:the )?(?:physical\w*|real world)
        - physical(?:ly)? (?:\w+ )?(?:and|or|as well as) (?:in )?(?:the )?digital\w*
        - digital (?:only )?(?:<attack>|<setting>|experiments?|environments?|world)
      unless: ['(?:extend\w*|from) (?:the )?digital|digital to physical|gap']
  physical:
    - says:
        - (?<!cyber )physical(?:ly)?(?! (?:layer|models?|laws?|properties|meaning|parameters))
        - print(?:s|ed|ing|able|er)?|t shirts?|eyeglass\w*|projectors?|laser|drive by|filmed|real (?:car|vehicle)
        - (?:stuck|attached|pasted|sticked|affixed) (?:on|onto|to) .. (?:signs?|objects?|cloth\w+|cars?|vehicles?|faces?)|wearable|outdoor (?:tests?|experiments?)
        - (?:adversarial|vehicle) camouflages?|camouflage (?:patterns?|generation)
  spatial:
    - says:
        - patch(?:es)?|stickers?|posters?|graffiti|eyeglass\w*|billboards?|scratches|(?:patterns?|textures?) on (?:the )?cloth\w+|adversarial (?:fram(?:es?|ing)|t shirts?|cloth\w+|logos?|watermarks?)
        - (?:small|local|limited|specific|confined|restricted|tiny) (?:image )?(?:regions?|areas?|parts?|portions?) (?:of|in|within) (?:the|an) (?:\w+ )?(?:image|scene)
        - (?:<perturbation>|modifications?|changes) (?:in|to|within|on) .. (?:local|salient|small|selected|specific|critical) (?:\w+ )?(?:regions?|areas?)
        - (?:parts?|surface|texture) of .. (?:cloth\w+|<object>)|(?:camouflage|clothing) textures?|local modifications?
        - (?:attack|perturb\w*|modif\w+) only ... (?:regions?|areas?|background|foreground)
        - copy paste attacks?|local (?:visible )?adversarial <perturbation>
        - locali[sz]ed (?:adversarial )?(?:<perturbation>|<attack>)|mask constrain\w+|attack area
      unless: ['patch (?:wise|embeddings?|tokens?|level|quilting)|(?:image|individual|each|all) patch(?:es)?|from other images|avoid\w* patch']

optimization:
  first-order:
    - says:
        - first order|gradient (?:based|descent|ascent|sign|information|steps?|updates?|estimat\w+|directions?|attacks?|optimi[sz]ation|methods?)
        - (?:estimat|approximat|comput|calculat|us|exploit|leverag|aggregat|accumulat|averag)\w+ (?:\w+ ){0,2}gradients?
        - zeroth order|finite differences?|natural evolution\w* strateg\w+|frank wolfe|proximal (?:gradient|splitting)
        - (?:integrat|updat|utili[sz]|combin|reweigh|stabili[sz])\w+ (?:\w+ ){0,2}gradients?
        - gradient (?:projections?|backpropagation|alignment|variance)|gradients of (?:each|the) (?:model|loss)
        - fast gradient|pgd|\w*fgsm|gradients? .. momentum|momentum (?:term|iterative)
      unless: ['second order|integrated gradients?|issues? of gradient|avoidance of|gradient (?:masking|obfuscation)']
  second-order:
    - says: ['second order (?!statistic)\w+|hessians?|newton|l bfgs']
      unless: [first order (?:procedure|approximation)]
  evolution-sampling:
    - says:
        - (?<!natural )evolution(?:ary)? (?:\w+ )?(?:algorithms?|strateg\w+|based|attacks?|search|optimi[sz]ation|computation|methods?|approach)
        - differential evolution\w*|genetic (?:algorithms?|programming)|cma es|particle swarm|pso|simulated annealing
        - random(?:i[sz]ed)? (?:search|walk)|bayesian optimi[sz]ation|(?:rejection|metropolis|biased|probabilistic \w+) sampling|monte carlo tree
    - says: ['randomly sampl\w+|random sampling|local search']
      if-anywhere: ['black box|quer(?:y|ies)']
      unless-found: [model-knowledge/full-black-box, optimization/first-order]

model-basis:
  victim-model:
    - follows-from:
        - model-knowledge/white-box
        - model-knowledge/output-transparent
        - model-knowledge/query-limited
        - model-knowledge/label-only
    - says: ['query based|querying|queries to|query access|black box apis?']
      unless-found: [model-knowledge/full-black-box]
    - follows-from: [optimization/evolution-sampling]
      if-anywhere: [black box]
      unless-found: [model-knowledge/full-black-box]
  surrogate-model:
    - says: ['<surrogate>|(?:as|of) (?:the )?(?:substitutes|surrogates)|(?:by|uses?|using) (?:\w+ )?surrogates|surrogate gradients?|distilled model|substitution model']
    - follows-from: [model-knowledge/full-black-box]

data-basis:
  training-data:
    - says:
        - (?:<perturbation>|patch(?:es)?|uaps?) ... (?:on|over|from|using) .. (?:victim's|model's|original|whole|entire) training (?:data|set|images)
  surrogate-data:
    - follows-from: [data-knowledge/surrogate-data]
  no-data:
    - says: ['data (?:free|independent)|input free']
      denies: ['(?:without|no) (?:using |requiring |access to |the need for )?(?:any )?(?:real |training |original )?data(?! augmentation)']
      unless: [both data dependent]
      unless-found: [data-basis/surrogate-data]
